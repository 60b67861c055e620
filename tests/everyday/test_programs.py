"""The default image's programs, small packages and locales."""

import pytest


async def output(box, script):
    """Run a script in a new folder. It must succeed, with nothing on stderr."""
    prologue = "folder=$(mktemp -d); trap 'rm -rf $folder' EXIT; cd $folder\n"
    done = await box.command("bash", "-e", "-o", "pipefail", "-c", prologue + script)
    assert (done["exit_code"], done["stderr"]) == (0, "")
    return done["stdout"].strip()


PROGRAMS = {
    "rg": ("printf 'a1\\nb22\\n' > f; rg -o '\\d{2}' .", "./f:22"),
    "patch": ("echo a > f; echo b > g; (diff -u f g || true) | patch -s f; cat f", "b"),
    "sqlite3": ("sqlite3 db 'create table t(n); insert into t values (2), (3); select sum(n) from t'", "5"),
    "7z": ("echo é > 名; 7z a x.7z 名 > /dev/null; 7z x -so x.7z 名", "é"),
    "bc": ("echo 'scale=4; 4 * a(1)' | bc -l", "3.1412"),
    "jq": ("""echo '{"a": [1, 2]}' | jq '.a | add'""", "3"),
    "pytest": ("echo 'def test(): assert 1' > test_a.py; pytest -q | grep -o '1 passed'", "1 passed"),
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_works(shared, name):
    script, expected = PROGRAMS[name]
    assert await output(shared, script) == expected


PACKAGES = """python - <<'END'
import bs4, datetime, duckdb, networkx, pytz, yaml
print(yaml.load("a: [1, 2]", yaml.CSafeLoader))
print(bs4.BeautifulSoup("<p>a<b>c", "lxml").b.text)
print(networkx.shortest_path(networkx.cycle_graph(5), 0, 3))
print(duckdb.sql("select sum(range), timestamptz '2026-01-01 00:00:00Z' from range(5)").fetchone()[0])
print(pytz.timezone("Asia/Kolkata").utcoffset(datetime.datetime(2026, 1, 1)))
END"""


async def test_the_small_packages_work(shared):
    assert (await output(shared, PACKAGES)).splitlines() == [
        "{'a': [1, 2]}",
        "c",
        "[0, 4, 3]",
        "10",
        "5:30:00",
    ]


async def test_git_commits_with_no_set_up_and_the_users_own_identity_wins(shared):
    script = """
        export HOME=$PWD; git init repo > /dev/null; cd repo; git commit -q --allow-empty -m one
        git config --global user.name Mine; git config --global user.email mine@example.com
        git commit -q --allow-empty -m two; git log --format='%s %an %ae'; git branch --show-current"""
    assert (await output(shared, script)).splitlines() == [
        "two Mine mine@example.com",
        "one Sandbox User user@sandbox.invalid",
        "main",
    ]


@pytest.mark.thorough
async def test_a_virtual_environment_has_pip_and_none_of_the_images_packages(shared):
    script = "python -m venv v; . v/bin/activate; pip list --format=freeze | cut -d= -f1"
    assert await output(shared, script) == "pip"


AMERICAN, GERMAN = "$1,234,567.50 March", "1.234.567,50 € März"
LOCALES = {
    **dict.fromkeys(["en_US.UTF-8", "en_US.utf8", "en_US.utf-8", "en_US", "en", "english"], AMERICAN),
    **dict.fromkeys(["de_DE.UTF-8", "de_DE", "de", "German"], GERMAN),
    "en_GB.UTF-8": "£1,234,567.50 March",
    "en_IN.UTF-8": "₹12,34,567.50 March",
    "es_ES.UTF-8": "1.234.567,50 € marzo",
    "fr_FR.UTF-8": "1 234 567,50 € mars",
    "ja_JP": "￥1,234,568 3月",
    "pt_BR.UTF8": "R$ 1.234.567,50 março",
    "ru_RU.UTF-8": "1 234 567,50 ₽ марта",
    "zh_CN": "￥1,234,567.50 三月",
}
FORMATS = """<<'END'
import datetime, locale, sys
for name in sys.argv[1:]:
    locale.setlocale(locale.LC_ALL, name)
    assert locale.getencoding() == "UTF-8", name
    print(*locale.currency(1234567.5, grouping=True).split(), f"{datetime.date(2026, 3, 1):%B}")
    locale.setlocale(locale.LC_ALL, locale.getlocale() if "_" in name else name)
END"""


async def test_locales_format_money_and_dates_under_their_usual_spellings(shared):
    printed = await output(shared, f"python - {' '.join(LOCALES)} {FORMATS}")
    assert dict(zip(LOCALES, printed.splitlines(), strict=True)) == LOCALES


async def test_locales_sort_in_their_own_order(shared):
    script = "for name in de_DE sv_SE; do printf 'z\\nä\\nB\\n' | LC_ALL=$name.UTF-8 sort | xargs; done"
    assert await output(shared, script) == "ä B z\nB z ä"
