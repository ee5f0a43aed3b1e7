"""In every notebook, the first picture that depends on a parameter, or on a line of code, follows it."""

import pytest

from notebook_cells import NOTEBOOKS

# A parameter and the picture that it changes first; then a line, its edit, and the same for that.
CASES = {
    "01": ("steps = 4", "training", "base=100", "base=3", "positions"),
    "02": ("steps = 4", "rules", "top.grad @ B.T)", "top.grad)", "as_written"),
    "03": ("steps = 4", "verdicts", ".exp() / len(omega)", ".relu() / len(omega)", "maps"),
    "04": ("seeds = 3", "known_geometry", "half.asinh()) / root", "half.asinh()) ** 2 / root", "disc"),
    "05": ("steps = 4", "tuning", '{"activation": "gelu"}', '{"activation": "relu2"}', "tuning"),
    "06": ("steps = 4", "my_router", "relu()).softmax(-1)", "relu()).sigmoid()", "my_router"),
    "07": ("steps = 4", "my_gate", "self.bias).sigmoid()", "self.bias + 2).sigmoid()", "my_gate"),
    "08": ("size = dict(d_model=32)", "leak", "reach=2):", "reach=3):", "leak"),
    "09": ("steps = 4", "my_swiglu", "F.silu(self.gate(x))", "F.gelu(self.gate(x))", "my_swiglu"),
    "10": ("steps = 4", "race", "(20, 0.02)", "(20, 0.001)", "simulation"),
}
CHEAPER = "workers, runs, seeds, steps = 1, 1, 2, 3"  # with one run, the race trains its start alone


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_a_picture_follows_a_parameter_and_an_edit(number, run_cells, text):
    parameter, by_parameter, old, new, by_edit = CASES[number]

    def numbers(*names, parameter="", old="", new=""):
        """All that was measured for those pictures, but for times."""
        pictured = run_cells(
            number, old, new, f"{CHEAPER}\ncorpus = {str(text)!r}\n{parameter}", until=names
        ).pictured
        untimed = (
            pictured[x].select_dtypes("float").filter(regex="^(?!.*(seconds|hours|step))") for x in names
        )
        return [table.to_csv(index=False) for table in untimed]

    usual = numbers(by_parameter, by_edit)
    assert numbers(by_parameter, parameter=parameter) != usual[:1]
    assert numbers(by_edit, old=old, new=new) != usual[1:]
    assert numbers(by_parameter, by_edit) == usual  # so the changes were no noise
