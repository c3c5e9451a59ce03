from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest

from ddp_bench.base.records.settings import Settings
from ddp_bench.base.records.trial import Trial
from ddp_bench.results.reports.cases import cases_of
from ddp_bench.results.reports.html import render_html
from ddp_bench.results.reports.plots import case_plots
from tests.results.reports.made_runs import CPU, EMPTY, GPU, made_run

AWKWARD = "<u>$\\x^$ 数\x1b"


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.source = render_html(runs)
        self.feed(self.source)
        self.plots = [part.split("</svg>")[0] for part in self.source.split("<svg")[1:]]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def page():
    return Page(made_run([AWKWARD], text=AWKWARD))


def test_the_page_needs_nothing_else(page):
    links = {value for name, value in page.attributes if name.endswith(("href", "src"))}
    ids = [value for name, value in page.attributes if name == "id"]
    assert links and links <= {f"#{name}" for name in ids}
    assert "://" not in page.source and "script" not in page.tags


def test_the_answer_comes_first_and_the_machine_last(page):
    order = ["best settings give", "num_workers=", "Samples/s against workers", "ceiling 1,000"]
    order += ["Where a batch's time goes"]
    order += ["by workers and prefetch", "Utilization", "Memory against speed", "first batches"]
    order += ["a worker died", "Scaling by rank count", "OMP_NUM_THREADS"]
    assert sorted(order, key=page.text.index) == order


def test_every_emulated_plot_is_marked(page):
    assert len(page.plots) == 11
    assert all(">emulated</text>" in plot for plot in page.plots)


def test_users_text_stays_text(page):
    assert "u" not in page.tags and "\x1b" not in page.source
    assert "&lt;u&gt;$\\x^$ 数\\x1b" in page.plots[0]


def test_machines_are_set_side_by_side():
    cluster = made_run(sizes=[8], gpu=True).model_copy(
        update={"nodes": (GPU, GPU), "slowest_node": 1}
    )
    page = Page(EMPTY, cluster)
    first_header = page.source.split("</thead>")[0]
    assert CPU.id in first_header and GPU.id in first_header
    assert "node 1, the slowest" in page.text and "emulated" not in "".join(page.plots)


def test_a_run_with_few_figures_gets_only_the_plots_that_it_can_fill():
    case = {"dataset": "stream", "world_size": 1, "batch_size": None, "step": "none"}
    trials = (
        Trial(**case, settings=Settings(), samples_per_s=0.5),
        Trial(**case, settings=Settings.of(1)),
    )
    page = Page(EMPTY.model_copy(update={"command": "tune", "trials": trials}))
    assert len(page.plots) == 1 and "unfinished" in page.text and "None" not in page.text
    assert "No trial has finished" in Page(EMPTY).text


def test_one_plot_is_an_svg_file_whatever_the_users_settings():
    plot = case_plots(cases_of(made_run([AWKWARD]))[0])["throughput"]
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        svg = plot.svg()
        assert matplotlib.rcParams["font.size"] == 30
    assert svg == plot.svg()
    assert "recommended" in ElementTree.fromstring(svg).itertext()
