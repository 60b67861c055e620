"""The default image's fonts, in matplotlib, fontconfig, Pillow and reportlab."""

import ast

import pytest

STAND_INS = {
    "SimHei": "Noto Sans CJK SC",
    "Microsoft YaHei": "Noto Sans CJK SC",
    "微软雅黑": "Noto Sans CJK SC",
    "simsun": "Noto Serif CJK SC",
    "Microsoft JhengHei": "Noto Sans CJK TC",
    "Meiryo": "Noto Sans CJK JP",
    "Malgun Gothic": "Noto Sans CJK KR",
    "Arial": "Liberation Sans",
    "Helvetica": "Liberation Sans",
    "Times New Roman": "Liberation Serif",
    "Courier New": "Liberation Mono",
    "Calibri": "Carlito",
    "Cambria": "Caladea",
}
WORDS = ["面积", "ひらがな", "면적", "المساحة", "שטח", "क्षेत्रफल", "পরিমাণ", "கொடு", "พื้นที่", "ផ្ទៃ", "ስፋት", "🚀"]


@pytest.fixture
def value(shared):
    """Runs code in a namespace of its own, and gives its `result`. It must print and warn of nothing."""

    async def run(code, **names):
        cell = f"(lambda scope: exec({code!r}, scope) or scope['result'])({names!r})"
        execution = await shared.run(cell)
        assert [output["output_type"] for output in execution["outputs"]] == ["execute_result"], execution[
            "text"
        ]
        return ast.literal_eval(execution["outputs"][0]["data"]["text/plain"])

    return run


FAMILIES_IN_MATPLOTLIB = """
import io, matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
result = {}
for name in names:
    for family in ("sans-serif", name):
        with matplotlib.rc_context({"font.family": family, "font.sans-serif": ["Nonesuch", name]}):
            figure = Figure(figsize=(1, 1))
            text = figure.text(0, 0, "销售 한 −1 $m^2$", weight="bold")
            figure.savefig(io.BytesIO())
            font = get_font(findfont(text.get_fontproperties()))
            result.setdefault(name, set()).add((font.family_name, font.style_name))
"""


async def test_matplotlib_has_stand_ins_and_gives_no_warning(value):
    found = await value(FAMILIES_IN_MATPLOTLIB, names=list(STAND_INS))
    assert found == {name: {(family, "Bold")} for name, family in STAND_INS.items()}


async def test_fontconfig_has_the_same_stand_ins(shared):
    script = 'for name; do fc-match --format "%{family[0]}\\n" "$name"; done'
    matched = await shared.command("sh", "-c", script, "sh", *STAND_INS)
    assert (matched["stdout"].splitlines(), matched["stderr"]) == (list(STAND_INS.values()), "")


async def test_every_stand_in_is_installed(value):
    code = """
from cellblock_fonts.stand_ins import FAMILIES
from matplotlib.font_manager import get_font_names
result = len(FAMILIES) > 100, sorted({*FAMILIES.values()} - {*get_font_names()})"""
    assert await value(code) == (True, [])


async def test_a_font_that_the_user_adds_comes_before_its_stand_in(value):
    code = """
import copy, tempfile
from fontTools.ttLib import TTFont
from matplotlib.font_manager import fontManager
manager = copy.copy(fontManager)
manager.ttflist = list(manager.ttflist)
before = manager.findfont("SimHei")
font = TTFont(manager.findfont("Caladea"))
for record in font["name"].names:
    record.string = "SimHei" if record.nameID == 1 else record.string
with tempfile.NamedTemporaryFile(suffix=".ttf") as file:
    font.save(file.name)
    manager.addfont(file.name)
    result = "NotoSansCJK" in before, str(manager.findfont("SimHei")) == file.name"""
    assert await value(code) == (True, True)


GLYPHS = """
import io
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager, get_font
from matplotlib.ft2font import LoadFlags
from matplotlib.mathtext import MathTextParser
font, figure, result = FontProperties(math_fontfamily=fontset), Figure(), {}
for word in words:
    laid_out = get_font(fontManager._find_fonts_by_props(font))._layout(word, LoadFlags.NO_HINTING)
    plain = [(item.ft_object.family_name, item.glyph_index) for item in laid_out]
    labels = [f"{word} $m^2$", r"$\\text{%s}^2$" % word]
    glyphs = (MathTextParser("path").parse(label, prop=font).glyphs[: len(plain)] for label in labels)
    result[word] = [plain, *([(glyph[0].family_name, glyph[3]) for glyph in each] for each in glyphs)]
    for label in [*labels, f"$x_{{{word}}}$"]:
        figure.text(0, 0, label, fontproperties=font)
figure.savefig(io.BytesIO(), format=kind)
"""


@pytest.mark.parametrize(("fontset", "kind"), [("dejavusans", "png"), ("cm", "svg"), ("stix", "pdf")])
async def test_a_word_beside_maths_has_the_glyphs_that_it_has_alone(value, fontset, kind):
    found = await value(GLYPHS, words=WORDS, fontset=fontset, kind=kind)
    assert list(found) == WORDS
    for plain, beside, within in found.values():
        assert plain == beside == within
        assert all(index and "Last Resort" not in family for family, index in plain)


PDF_TEXT = """
import io, pdfplumber
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont, stringWidth
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.platypus import Paragraph, SimpleDocTemplate
for font in (
    UnicodeCIDFont("STSong-Light"),
    TTFont("SimHei", "SimHei.ttf"),
    TTFont("Noto", "/usr/share/fonts/opentype/noto/NotoSansCJK-Regular.ttc", subfontIndex=2),
    TTFont("ZenHei", "/usr/share/fonts/truetype/wqy/wqy-zenhei.ttc"),
):
    registerFont(font)
file = io.BytesIO()
story = [Paragraph(text, ParagraphStyle("", fontName=name, leading=30)) for name, text in lines]
SimpleDocTemplate(file).build(story)
drawn = pdfplumber.open(file).pages[0].extract_text_lines(y_tolerance=8)
result = [
    (line["text"], round(line["x1"] - line["x0"] - stringWidth(text, name, 10)))
    for line, (name, text) in zip(drawn, lines)
]
"""


async def test_reportlab_writes_other_scripts_with_the_fonts_that_people_try(value):
    lines = [
        ("STSong-Light", "销售报告"),
        *((name, "销售报告 ひらがな 한국어") for name in ("SimHei", "Noto", "ZenHei")),
        *(
            (name, "Łódź 销售 café Москва ₹5 end")
            for name in ("Helvetica", "Times-Roman", "Courier-BoldOblique")
        ),
    ]
    assert await value(PDF_TEXT, lines=lines) == [(text, 0) for _, text in lines]


async def test_pillow_finds_fonts_by_their_usual_file_names(value):
    code = "from PIL.ImageFont import truetype; result = [truetype(name).getname() for name in names]"
    assert await value(code, names=["arial.ttf", "Arial.ttf", "timesbd.ttf", "msyh.ttc"]) == [
        *[("Liberation Sans", "Regular")] * 2,
        ("Liberation Serif", "Bold"),
        ("WenQuanYi Micro Hei", "Regular"),
    ]


async def test_a_weight_that_a_font_lacks_is_taken_without_a_warning(value):
    code = "import matplotlib.font_manager as m; result = str(m.findfont('Arial:semibold'))"
    assert (await value(code)).endswith("LiberationSans-Bold.ttf")
