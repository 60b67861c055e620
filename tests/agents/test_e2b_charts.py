"""`chart` and `data` in results, as E2B's own SDK parses them."""

import datetime

import pytest
from e2b_code_interpreter import Sandbox

from tests.agents.test_e2b import options

IMPORTS = "import datetime, decimal, numpy as np, pandas as pd, matplotlib.pyplot as plt"


@pytest.fixture
def sandbox(api):
    with Sandbox.create(**options(api.server)) as made:
        made.run_code(f"{IMPORTS}; plt.rcParams['figure.dpi'] = 30")
        yield made


def chart_of(sandbox, code):
    done = sandbox.run_code(f"{code}\nplt.show()")
    assert done.error is None, done.error.traceback
    [result] = done.results
    assert result.png and not result.extra
    return result.chart


def series(chart):
    return {element.label: element.points for element in chart.elements}


def bars(chart):
    return [(bar.group, bar.label, bar.value) for bar in chart.elements]


def boxes(chart):
    return {
        box.label: [box.min, box.first_quartile, box.median, box.third_quartile, box.max, box.outliers]
        for box in chart.elements
    }


def test_each_kind_of_chart_and_a_dataframe(sandbox):
    figure = chart_of(
        sandbox,
        """
figure, (line, dots, bar, pie, box, picture) = plt.subplots(6); figure.suptitle('All')
days = [datetime.date(2024, 2, 28) + datetime.timedelta(n) for n in range(3)]
line.plot(days, [1, np.nan, 100], label='up'); line.plot(days[:1], [5]); line.axhline(3)
line.set(title='Growth', xlabel='Day', ylabel='Mass (kg)', yscale='log')
dots.scatter([1, 2], ['low', 'high'], label='seen')
bar.bar(['a', 'b'], [3, -4], label='2024'); bar.bar(['a', 'b'], [1, 1], bottom=[3, 0])
pie.pie([90, 10], labels=['No', 'Yes'], shadow=True)
box.boxplot([[95, 89, 76, 91, 84, 87], [2, 2]], tick_labels=['A', 'B'], patch_artist=True)
figure.colorbar(picture.imshow([[1]])); picture.set_title('Heat')""",
    )
    line, dots, bar, pie, box, picture = figure.elements
    assert (figure.type, figure.title) == ("superchart", "All")
    kinds = [chart.type for chart in figure.elements]
    assert kinds == ["line", "scatter", "bar", "pie", "box_and_whisker", "unknown"]
    assert (line.title, line.x_label, line.x_unit, line.y_unit) == ("Growth", "Day", None, "kg")
    assert (line.x_scale, line.y_scale, dots.x_scale, dots.y_scale) == (
        "datetime",
        "log",
        "linear",
        "categorical",
    )
    assert series(line) == {
        "up": [("2024-02-28T00:00:00", 1), ("2024-03-01T00:00:00", 100)],
        "Line 1": [("2024-02-28T00:00:00", 5)],
    }
    assert datetime.datetime.fromisoformat(line.x_ticks[0]).year == 2024
    assert len(line.x_ticks) == len(line.x_tick_labels)
    assert (series(dots), dots.y_tick_labels) == ({"seen": [(1, "low"), (2, "high")]}, ["low", "high"])
    assert bars(bar) == [("2024", "a", 3), ("2024", "b", -4), ("Group 1", "a", 1), ("Group 1", "b", 1)]
    assert [(part.label, part.angle, part.radius) for part in pie.elements] == [
        ("No", 324, 1),
        ("Yes", 36, 1),
    ]
    assert boxes(box) == {"A": [84, 84.75, 88, 90.5, 95, [76]], "B": [2, 2, 2, 2, 2, []]}
    assert (picture.title, picture.elements) == ("Heat", [])

    [table] = sandbox.run_code("""pd.DataFrame({
    'n': [1, 2], 3: [0.5, np.inf], 'when': pd.to_datetime(['2024-01-02', None]), 'text': ['é', None],
    'maybe': pd.array([True, None]), 'any': [{'k': np.arange(2)}, decimal.Decimal('1.10')]})""").results
    assert table.html and table.data == {
        "n": [1, 2],
        "3": [0.5, None],
        "when": ["2024-01-02T00:00:00", None],
        "text": ["é", None],
        "maybe": [True, None],
        "any": [{"k": [0, 1]}, "1.10"],
    }


def test_what_is_too_large_or_broken_is_shown_without_its_data(sandbox):
    done = sandbox.run_code("""
loop = []; loop.append(loop)
for column in (range(100_001), ['x' * 100_000] * 41, [loop], range(100_000)):
    display(pd.DataFrame({'a': column}))
plt.plot(range(100_001));""")
    assert done.error is None
    assert [(bool(result.text), bool(result.data), result.chart) for result in done.results] == [
        *[(True, False, None)] * 3,
        (True, True, None),
        (True, False, None),
    ]


def test_a_cell_from_another_door_computes_no_data(sandbox, client):
    assert sandbox.run_code("table = pd.DataFrame({'a': [1]}); table").results[0].data == {"a": [1]}
    [output] = client.get_session(sandbox.sandbox_id).run("table").outputs
    assert set(output["data"]) == {"text/plain", "text/html"}


async def test_data_is_masked_as_text_is(tenant):
    await tenant.set_policy(mask=["email", "card"])
    with Sandbox.create(**options(tenant.operator.server, (await tenant.client()).token)) as own:
        columns = {"to": ["a@example.com"], "card": [4111111111111111], "n": [10**13]}
        code = f"import pandas; pandas.DataFrame({columns})"
        assert own.run_code(code).results[0].data == {
            "to": ["[e-mail]"],
            "card": ["[card number]"],
            "n": [10**13],
        }


@pytest.mark.thorough
def test_charts_that_pandas_and_seaborn_draw(sandbox):
    sandbox.run_code("""import seaborn as sns
wide = pd.DataFrame({'a': [1, 2], 'b': [3, 4]}, index=['x', 'y'])
long = pd.DataFrame({'day': [*'mmtt'], 'who': [*'abab'], 'n': [1, 2, 3, 4], 'at': [0, 0, 1, 1]})""")
    grouped = [("a", "x", 1), ("a", "y", 2), ("b", "x", 3), ("b", "y", 4)]
    for code in ("wide.plot.bar()", "wide.plot.barh(stacked=True)"):
        assert bars(chart_of(sandbox, code)) == grouped
    chart = chart_of(sandbox, "sns.barplot(long, y='day', x='n', hue='who')")
    assert bars(chart) == [("a", "m", 1), ("a", "t", 3), ("b", "m", 2), ("b", "t", 4)]
    assert (chart.x_label, chart.y_label) == ("day", "n")
    assert bars(chart_of(sandbox, "plt.hist([0, 1, 1], bins=2)")) == [
        ("Group 0", "0.25", 1),
        ("Group 0", "0.75", 2),
    ]

    chart = chart_of(sandbox, "sns.lineplot(long, x='at', y='n', hue='who')")
    assert series(chart) == {"a": [(0, 1), (1, 3)], "b": [(0, 2), (1, 4)]}
    chart = chart_of(
        sandbox, "pd.Series([1, 2], pd.date_range('2024-01-01', periods=2, freq='MS'), name='s').plot()"
    )
    assert series(chart) == {"s": [("2024-01-01T00:00:00", 1), ("2024-02-01T00:00:00", 2)]}
    chart = chart_of(
        sandbox, "plt.plot(pd.date_range('2024-01-01', periods=1, tz='Asia/Tokyo'), [1], label='z')"
    )
    assert (chart.x_scale, series(chart)) == ("datetime", {"z": [("2024-01-01T00:00:00+09:00", 1)]})
    chart = chart_of(sandbox, "plt.errorbar([0, 1], [1, 2], yerr=1, capsize=2, label='e')")
    assert (chart.type, series(chart)) == ("line", {"e": [(0, 1), (1, 2)]})
    chart = chart_of(sandbox, "plt.plot([0, 1], 'o'); plt.plot([0, 1]); plt.legend(['dots', 'fit'])")
    assert (chart.type, [*series(chart)]) == ("scatter", ["dots", "fit"])
    chart = chart_of(sandbox, "plt.scatter([1, 2], np.ma.array([1, 2], mask=[0, 1]))")
    assert series(chart) == {"Dataset 0": [(1, 1)]}

    sandbox.run_code("spread = pd.DataFrame({'v': [1, 2, 3, 4, 50]})")
    for code in (
        "spread.plot.box()",
        "sns.boxplot(spread, orient='h')",
        "plt.boxplot(spread, tick_labels=['v'], notch=True, showmeans=True, showcaps=False)",
        "plt.boxplot(spread, tick_labels=['v'], orientation='horizontal', showmeans=True, meanline=True)",
    ):
        assert boxes(chart_of(sandbox, code)) == {"v": [1, 2, 3, 4, 4, [50]]}, code
    assert chart_of(sandbox, "plt.axes(projection='3d').plot([1], [1], [1])").type == "unknown"
