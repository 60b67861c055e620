"""Outputs of the libraries that the default image lacks, made by the real ones here."""

from unittest.mock import patch

import altair
import folium
from bokeh import io, layouts, models, plotting

SQUARES = [
    {
        "type": "Feature",
        "id": name,
        "geometry": {"type": "Polygon", "coordinates": [[[x, 59], [x + 1, 59], [x + 1, 60], [x, 60]]]},
    }
    for x, name in enumerate("ab", 9)
]


def altair_chart(data=None, **encodings):
    data = data or altair.Data(values=[{"city": "Oslo", "mm": 763}, {"city": "Lima", "mm": 6}])
    return altair.Chart(data, height=120).mark_bar().encode(x="city:N", y="mm:Q", tooltip="mm:Q", **encodings)


def bokeh_plot(**options):
    plot = plotting.figure(height=200, title="Rain", **options)
    plot.scatter([1], [763], size=150)
    return plot


def under_widgets(markup, plot):
    rows = models.ColumnDataSource({"city": ["Lima"]})
    table = models.DataTable(source=rows, columns=[models.TableColumn(field="city")], height=60)
    return layouts.column(models.Div(text=markup), table, plot)


def bokeh_outputs(model):
    """All that `output_notebook()` and `show(model)` display."""
    with patch("IPython.display.publish_display_data") as published:
        io.output_notebook()
        io.show(model)
    io.reset_output()
    return [call.args[0] for call in published.call_args_list]


def bokeh_with_callback(code):
    plot = bokeh_plot()
    plot.js_on_event("tap", models.CustomJS(code=code))
    return plot


def folium_map(label="Oslo"):
    drawn = folium.Map()
    folium.Marker([59.9, 10.7], tooltip=label, popup="763 mm").add_to(drawn)
    folium.PolyLine([[59, 9], [59.5, 8]], color="red").add_to(drawn)
    areas = {"type": "FeatureCollection", "features": SQUARES}
    folium.Choropleth(areas, data={"a": 1, "b": 5}, key_on="feature.id", fill_color="Blues").add_to(drawn)
    return {"text/html": drawn._repr_html_()}


def displaying(*bundles):
    """The code of a cell that has these outputs."""
    return f"for bundle in {bundles!r}: display(bundle, raw=True)"
