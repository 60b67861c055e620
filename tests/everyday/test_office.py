"""The job of notebooks/office.ipynb: on its own files, and on others that share no code with its readers."""

import io
import json
import zipfile
from xml.etree import ElementTree

import nbformat
import pytest
import xlwt
from PIL import Image

from tests.jupyter.test_clients import NOTEBOOKS, PAPERMILL, execute, kinds
from tests.support.client import printed

CSV = (
    "\ufeffExport; März\r\n\r\n Produkt ;Umsatz\r\n"
    'KAFFEE ;"1.000,25 €"\r\n\r\n;\r\nTee;k.A.\r\n"Tee";300,5\r\nKaffee;-100,25\xa0€\r\nkakao;200'
)
XLS = [("Product", "Sales"), ("Tea", 600), ("Coffee", 450.5), ("Cocoa", 100)]
PDF = [
    ("Product", "Sales"),
    ("Cocoa", "1,200.00"),
    ("Tea", "750.00"),
    ("Cocoa", "(50.00)"),
    ("Coffee", "80.75"),
]
TITLE = "Sales of €4,531.75"
TABLE = [
    ["Product", "Berlin", "Dublin", "Lisbon"],
    ["Cocoa", "200.00", "100.00", "1,150.00"],
    ["Coffee", "900.00", "450.50", "80.75"],
    ["Tea", "300.50", "600.00", "750.00"],
]
AMOUNTS = [[float(amount.replace(",", "")) for amount in row[1:]] for row in TABLE[1:]]
# matplotlib's first three.
COLOURS = [(31, 119, 180), (255, 127, 14), (44, 160, 44)]


def xls(rows):
    book, file = xlwt.Workbook(), io.BytesIO()
    sheet = book.add_sheet("März")
    for row, values in enumerate(rows):
        for column, value in enumerate(values):
            sheet.write(row, column, value)
    book.save(file)
    return file.getvalue()


def pdf(rows):
    """One page, with a ruled table."""
    drawing = ""
    for row, values in enumerate(rows):
        for column, value in enumerate(values):
            x, y = 50 + 100 * column, 700 - 20 * row
            drawing += f"{x} {y} 100 20 re S BT /F 10 Tf {x + 5} {y + 6} Td <{value.encode().hex()}> Tj ET\n"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 /MediaBox [0 0 595 842] >>",
        "<< /Type /Page /Parent 2 0 R /Contents 4 0 R /Resources << /Font << /F 5 0 R >> >> >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    body, index = "%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{index}trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def part(archive, prefix):
    [name] = (name for name in archive.namelist() if name.startswith(prefix))
    return ElementTree.fromstring(archive.read(name))


def texts(element, tag):
    return [found.text for found in element.iterfind(f".//{{*}}{tag}")]


def bar_heights(png):
    """In pixels, from left to right. A bar is a run of columns with one colour just above the axis."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    pixels = image.load()
    floor = max(y for y in range(image.height) for x in range(0, image.width, 9) if pixels[x, y] in COLOURS)
    edges = [x for x in range(1, image.width) if pixels[x - 1, floor] != pixels[x, floor] in COLOURS]
    return [next(up for up in range(floor) if pixels[x + 3, floor - up] != pixels[x, floor]) for x in edges]


async def test_three_kinds_of_file_go_in_and_five_come_out_right(api):
    box = await api.create()
    for name, content in {"berlin.csv": CSV.encode(), "dublin.xls": xls(XLS), "lisbon.pdf": pdf(PDF)}.items():
        await box.upload(name, content)
    for cell in nbformat.read(NOTEBOOKS / "office.ipynb", 4).cells:
        if cell.cell_type == "code" and "inputs" not in cell.metadata.get("tags", ()):
            result = await box.run(cell.source)
            assert (result["status"], printed(result["outputs"], "stderr")) == ("ok", ""), result["text"]

    png, amounts = await box.download("sales.png"), [amount for row in AMOUNTS for amount in row]
    heights = bar_heights(png)
    assert heights == pytest.approx([amount * max(heights) / max(amounts) for amount in amounts], abs=3)

    workbook, document, deck = [
        zipfile.ZipFile(io.BytesIO(await box.download(f"sales.{kind}"))) for kind in ("xlsx", "docx", "pptx")
    ]
    strings = texts(part(workbook, "xl/sharedStrings.xml"), "t")
    assert [
        [strings[int(cell[0].text)] if cell.get("t") == "s" else float(cell[0].text) for cell in row]
        for row in part(workbook, "xl/worksheets/sheet").iterfind(".//{*}row")
    ] == [TABLE[0], *([row[0], *numbers] for row, numbers in zip(TABLE[1:], AMOUNTS, strict=True))]

    body = part(document, "word/document.xml")
    assert [texts(body, "t")[0], *(texts(row, "t") for row in body.iterfind(".//{*}tr"))] == [TITLE, *TABLE]
    assert document.read("word/media/image1.png") == png

    assert texts(part(deck, "ppt/slides/slide"), "t") == [TITLE]
    series = part(deck, "ppt/charts/chart").iterfind(".//{*}ser")
    assert {texts(one, "v")[0]: tuple(map(float, texts(one.find("{*}val"), "v"))) for one in series} == dict(
        zip(TABLE[0][1:], zip(*AMOUNTS, strict=True), strict=True)
    )

    reread = "import pypdf; [page] = pypdf.PdfReader('sales.pdf').pages; print(page.extract_text())"
    assert (await box.text(reread)).split() == [*TITLE.split(), *(word for row in TABLE for word in row)]
    assert await box.text("[picture.image.size for picture in page.images]") == "[(640, 480)]"

    for engine in (None, "calamine"):
        result = await box.run(
            f"print(pd.read_excel('dublin.xls', engine={engine!r}).to_json(orient='values'))"
        )
        assert json.loads(result["text"]) == [list(row) for row in XLS[1:]]
    assert await box.text("pd.read_excel('sales.xlsx').shape") == "(3, 4)"


@pytest.mark.thorough
def test_papermill_runs_the_notebook(server, tmp_path):
    _, outputs = execute(PAPERMILL, NOTEBOOKS / "office.ipynb", server, tmp_path)
    assert (kinds(outputs).count("image/png"), kinds(outputs).count("text/html")) == (2, 1)
    files = [f"sales.{kind}" for kind in ("docx", "pdf", "png", "pptx", "xlsx")]
    assert printed(outputs).split() == ["Sales", "of", "€4,488.10", *files]
    assert printed(outputs, "stderr") == ""
