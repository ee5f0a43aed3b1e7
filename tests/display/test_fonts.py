import warnings

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from archlab.display import theme

LABEL = "汉字のかな"


def write_font(path, letters):
    pen = TTGlyphPen(None)
    pen.moveTo((100, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "letter"])
    font.setupCharacterMap(dict.fromkeys(map(ord, letters), "letter"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "letter": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys((".notdef", "letter"), (1000, 100)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


@theme.themed
def missing_glyphs():
    figure, (ax,) = theme.panels()
    ax.bar([LABEL], [1], label=LABEL)
    figure.legend()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        theme.png(figure)
    return [x for x in caught if "missing from" in str(x.message)]


def test_a_font_that_was_installed_after_matplotlib_is_found(tmp_path, monkeypatch):
    write_font(path := str(tmp_path / "triangles.ttf"), LABEL + "あ")
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    monkeypatch.setattr(theme, "font_families", theme.font_families.__wrapped__)
    for installed, boxes in (([], True), ([path], False)):
        monkeypatch.setattr(font_manager, "findSystemFonts", installed.copy)
        assert bool(missing_glyphs()) == boxes
