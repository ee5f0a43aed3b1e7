"""The notebooks' controls, moved in real JupyterLab."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import wait_until

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
PATIENCE = 240_000  # milliseconds
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
IDLE = f"{KERNEL}?.connectionStatus == 'connected' && {KERNEL}.status == 'idle'"
SETTINGS = {
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    subprocess.run(
        [sys.executable, "-m", "archlab", "init", made := tmp_path_factory.mktemp("lab")], check=True
    )
    for name, values in SETTINGS.items():
        path = made / "jupyter/lab/user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    return made


@pytest.fixture(scope="module")
def lab(folder):
    """A page with JupyterLab in it. That takes a while to load, so the notebooks take turns there."""
    env = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), str(folder / "jupyter"))
    env |= {
        "JUPYTER_TOKEN": secrets.token_hex(),
        "LOKY_MAX_CPU_COUNT": "1",
        "ARCHLAB_DATA": str(folder / "data"),
    }
    # Those of nbval, so that no notebook trains twice.
    env["ARCHLAB_RUNS"] = os.environ.get("ARCHLAB_TRAINED_RUNS") or str(folder / "runs")
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"]
    # Left to choose, two servers that start together may both take 8888.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options += [f"--port={port}", "--ServerApp.port_retries=0"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    server = subprocess.Popen(
        [sys.executable, "-m", "archlab", "lab", *options], cwd=folder, env=os.environ | env
    )
    try:
        wait_until(lambda: listens(port))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=BROWSER)
            page = browser.new_page(viewport={"width": 1300, "height": 1000})
            page.set_default_timeout(PATIENCE)
            expect.set_options(timeout=PATIENCE)
            page.goto(f"http://127.0.0.1:{port}/lab?token={env['JUPYTER_TOKEN']}")
            page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
            yield page
            browser.close()
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def page(lab, notebook):
    """The notebook, after Run All."""
    lab.evaluate(
        """async path => {
            const app = window.jupyterapp;
            await app.restored;
            await app.serviceManager.sessions.shutdownAll();
            [...app.shell.widgets('main')].forEach(x => x.dispose());
            await app.commands.execute('docmanager:open', {path});
        }""",
        f"notebooks/{notebook}.ipynb",
    )
    lab.wait_for_function(IDLE)
    assert command(lab, "notebook:run-all-cells") != notebook.startswith("08")  # which pauses
    return lab


def command(page, name):
    """Whether it ran to its end."""
    return page.evaluate(f"window.jupyterapp.commands.execute('{name}').then(x => x !== false, () => false)")


def select(page, source):
    page.evaluate(
        """source => {
            const book = window.jupyterapp.shell.currentWidget.content;
            book.activeCellIndex = book.widgets.findIndex(x => x.model.sharedModel.source.includes(source));
        }""",
        source,
    )


def reload(page):
    command(page, "docmanager:save")
    page.reload()
    page.wait_for_function(IDLE)


def reopen_with_a_new_kernel(page):
    page.evaluate(f"{KERNEL}.restart()")
    reload(page)


def looks_whole(page, live):
    """No error or progress bar is on show, and each set of controls is there, or else what stands for it."""
    stills = page.locator(".archlab-still")
    expect(stills.first).to_be_attached()
    expect(page.locator(".archlab-live")).to_have_count(stills.count() if live else 0)
    expect(stills.filter(visible=True)).to_have_count(0 if live else stills.count())
    outputs = page.locator(".jp-OutputArea-output").filter(visible=True)
    assert not outputs.filter(
        has_text=re.compile(r"Error displaying|Loading widget|No renderer|\d%\|")
    ).count()
    assert not page.locator("[data-mime-type='application/vnd.jupyter.error']").count()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def says(page, words):
    return expect(page.locator(".widget-html", has_text=words).first)


def move(page, label):
    """Move a slider, a menu or a box of text, and wait for its picture to change."""
    controls = page.locator(".widget-slider, .widget-dropdown, .widget-text")
    control = controls.filter(has=page.get_by_text(label, exact=True)).first
    picture = control.locator("xpath=ancestor::*[contains(@class, 'widget-vbox')][1]").locator(
        "img.widget-image"
    )
    expect(picture).to_have_attribute("src", re.compile("blob:"))
    before, kind = picture.get_attribute("src"), control.get_attribute("class")
    if "widget-slider" in kind:
        handle = control.locator(".noUi-handle")
        at_end = handle.get_attribute("aria-valuenow") == handle.get_attribute("aria-valuemax")
        handle.press("ArrowLeft" if at_end else "ArrowRight")
    elif "widget-dropdown" in kind:
        menu = control.locator("select")
        menu.select_option(index=menu.evaluate("menu => (menu.selectedIndex + 1) % menu.length"))
    else:
        control.locator("input").press_sequentially(" <i> more")
        control.locator("input").press("Enter")
    expect(picture, label).not_to_have_attribute("src", before, timeout=60_000)


CONTROLS = {
    "01_architecture": ["layer", "d_model", "positions"],
    "02_gradient_quality": ["rule", "layer", "progress", "λ", "results"],
    "03_attention_similarity": ["features", "scale", "variant", "layer", "head"],
    "04_geometry_analysis": ["κ", "query_length", "start", "progress", "results"],
    "05_statistical_validation": ["seeds", "margin", "level", "results"],
    "06_routing_and_refinement": ["k", "temperature", "iterations", "mode", "penalty", "sentence", "words"],
    "07_depth_as_time": ["gate", "t"],
    "08_your_own_variant": ["view"],
    "09_known_results": ["protocol"],
    "10_race": ["useless", "gain", "noisier"],
}


def train_and_prompt(page, _):
    button(page, "Train").click()
    says(page, re.compile(r"step \d+, loss")).to_be_visible()
    page.evaluate(f"{KERNEL}.interrupt()")
    says(page, "Stopped").to_be_visible()
    prompt(page, _)


def prompt(page, _):
    page.locator(".widget-textarea textarea").fill("<i>the")
    button(page, "Generate").click()
    says(page, "<i>the").to_be_visible()


def goes_on(page):
    says(page, re.compile("Under way.*steps=99999")).to_be_visible()
    status = page.locator(".widget-html", has_text="Training.")
    expect(status).not_to_have_text(status.inner_text())


def use_the_panel(page, folder):
    def fill(label, text):
        box = page.locator(".widget-text", has=page.get_by_text(label, exact=True)).locator("input")
        box.fill(text)
        box.press("Enter")

    page.locator(".widget-dropdown", has=page.get_by_text("protocol", exact=True)).locator(
        "select"
    ).select_option(index=3)
    for label, text in {"width": "16", "layers": "1", "seeds": "2", "steps": "99999"}.items():
        fill(label, text)
    says(page, "steps=99999, d_model=16, n_layers=1, seeds=2").to_be_visible()
    says(page, "Expect about").to_be_visible()
    button(page, "Run").dblclick()
    try:
        says(page, "Training.").to_be_visible()
        reload(page)
        goes_on(page)
        select(page, "archlab.panel(")
        command(page, "notebook:run-cell")
        goes_on(page)
        reopen_with_a_new_kernel(page)
        command(page, "notebook:run-all-cells")
        goes_on(page)
    finally:
        button(page, "Stop").click()
    says(page, "Stopped. Press Run").to_be_visible()
    fill("steps", "20")
    says(page, "steps=20, d_model=16").to_be_visible()
    button(page, "Run").click()
    says(page, "Finished.").to_be_visible()
    says(page, re.compile(r"smeared keys.*baseline.*nats.*times the step time")).to_be_visible()
    button(page, "Export").click()
    says(page, "Wrote paper").to_be_visible()
    assert "class SmearedKeys" in (folder / "notebooks/paper/repeat.py").read_text()


@pytest.mark.parametrize("notebook", CONTROLS)
def test_a_notebook_is_whole_and_its_controls_work_after_a_reload_too(notebook, page, folder):
    if notebook.startswith("08"):
        looks_whole(page, live=True)
        expect(page.get_by_text("Run All stops here.").last).to_be_visible()
        assert not (folder / "figures/exports").exists()
        select(page, "def run_study")
        assert command(page, "notebook:run-all-below")
    looks_whole(page, live=True)
    move(page, CONTROLS[notebook][0])
    reload(page)
    looks_whole(page, live=True)
    for label in CONTROLS[notebook]:
        move(page, label)
    if more := {"01": train_and_prompt, "04": prompt, "08": use_the_panel}.get(notebook[:2]):
        more(page, folder)
    if shots := os.environ.get("ARCHLAB_SCREENSHOTS"):
        page.screenshot(path=f"{shots}/{notebook}.png")
    reopen_with_a_new_kernel(page)
    looks_whole(page, live=False)
    if shots:
        page.locator(".archlab-still").first.scroll_into_view_if_needed()
        page.screenshot(path=f"{shots}/{notebook}-reopened.png")
