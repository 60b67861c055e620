"""What to use instead of a package or program that an image lacks. Only those that it has are named."""

from collections.abc import Iterable

# For each job: the modules, packages and programs that are asked for, and the packages that also do it.
_JOBS = (
    (
        "fitz pymupdf PyPDF2 PyPDF3 PyPDF4 pdfminer pdfrw pikepdf pdfplumber pypdf pdftotext pdfinfo pdftk "
        "qpdf mutool gs pdfunite pdfseparate",
        "pypdf pdfplumber pypdfium2",
    ),
    ("camelot camelot-py tabula tabula-py", "pdfplumber"),
    ("pdf2image pdftoppm pdftocairo pdfimages wand", "pypdfium2"),
    (
        "fpdf fpdf2 weasyprint pdfkit xhtml2pdf borb docx2pdf wkhtmltopdf pdflatex xelatex latexmk",
        "reportlab",
    ),
    ("xlwt xlutils pyexcel xlwings ezodf", "openpyxl xlsxwriter"),
    ("xlrd pyxlsb odf odfpy xlsx2csv", "python-calamine openpyxl"),
    ("docx2txt docxtpl mammoth textract antiword pypandoc pandoc", "python-docx"),
    ("libreoffice soffice unoconv", "python-docx openpyxl python-pptx reportlab"),
    ("cv2 opencv-python opencv-python-headless skimage scikit-image imageio convert magick", "pillow scipy"),
    ("xgboost lightgbm catboost torch tensorflow keras jax", "scikit-learn"),
    ("polars dask pyspark vaex modin pandasql", "pandas duckdb pyarrow"),
    ("fastparquet", "pyarrow"),
    ("altair bokeh plotnine holoviews hvplot pygal kaleido gnuplot", "matplotlib seaborn"),
    ("graphviz pydot pygraphviz igraph dot", "networkx matplotlib"),
    ("prophet pmdarima pingouin lifelines", "statsmodels"),
    ("pulp cvxpy ortools pyomo", "scipy"),
    ("html5lib selectolax parsel scrapy", "beautifulsoup4 lxml"),
    ("httpx aiohttp wget", "requests"),
    ("ruamel yq", "pyyaml"),
    ("prettytable texttable", "tabulate"),
)
_SUBSTITUTES = {name.lower(): others.split() for names, others in _JOBS for name in names.split()}
_IN_FULL_IMAGE = (
    "cv2 opencv-python opencv-python-headless xgboost geopandas polars altair bokeh kaleido "
    "gcc g++ cc make node libreoffice soffice pandoc pdftotext pdftoppm pdfinfo tesseract ffmpeg ffprobe dot"
)
# Packages whose module has another name. On an index, the module's name is often a stranger's.
_PACKAGES = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "fpdf": "fpdf2",
    "odf": "odfpy",
    "PIL": "pillow",
    "pptx": "python-pptx",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "tabula": "tabula-py",
    "yaml": "pyyaml",
}


def package_of(module: str) -> str | None:
    """Return the package to install for a module, if it is known to have another name."""
    return _PACKAGES.get(module)


def is_among(name: str, packages: Iterable[str]) -> bool:
    """Whether a module or a package is one of these packages."""
    return _normalized(package_of(name) or name) in map(_normalized, packages)


def _normalized(package: str) -> str:
    return package.lower().replace("_", "-")


def is_known(name: str) -> bool:
    return name.lower() in _SUBSTITUTES or name in _PACKAGES or is_in_full_image(name)


def is_in_full_image(name: str) -> bool:
    return name.lower() in _IN_FULL_IMAGE.split()


def for_missing(name: str, packages: Iterable[str]) -> list[str]:
    """Return those of an image's packages that do the job of a missing package or program."""
    installed = set(map(_normalized, packages))
    return [other for other in _SUBSTITUTES.get(name.lower(), []) if other in installed]
