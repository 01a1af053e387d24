import io
import re
import sys

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jtrain.reporting.console import Progress
from jtrain.reporting.logs import open_logs
from jtrain.reporting.pictures import Gallery, Picture, draw_contact_sheet
from jtrain.runtime import process
from jtrain.storage.run_folder import RunFolder
from tests.support import rows

ROW = {"loss": 0.5, "learning_rate": 1e-3, "examples_per_second": 1234.0, "data_wait": 0.03}
ROW |= {"flops_per_second": 2.5e13, "share_of_peak": 0.0253, "memory_gb": 11.27}
DESCRIPTION = "loss 0.5  lr 1.0e-03  1,234 ex/s  01:30 left  data wait 3%  25.0TFLOP/s  2.5% of peak  11.3 GB"


def test_resuming_drops_later_and_torn_rows_from_both_logs(tmp_path):
    with open_logs(RunFolder(tmp_path), None, "") as logs:
        for step in (1, 2, 3):
            logs.add(step, "train", {"loss": step / 2})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "spl')
    with open_logs(RunFolder(tmp_path), 2, "") as logs:
        logs.add(3, "valid", {"loss": float("nan")})
    assert [(row["step"], row["loss"]) for row in rows(tmp_path)] == [(1, 0.5), (2, 1.0), (3, None)]

    shown = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in shown.Scalars("train/loss")] == [(1, 0.5), (2, 1.0)]
    assert [event.step for event in shown.Scalars("valid/loss")] == [3]


def test_tensorboard_has_the_config_and_the_reports_pictures(ocr_run):
    shown = EventAccumulator(str(ocr_run[0] / "tensorboard")).Reload()
    assert "    steps = 250" in shown.Tensors("config")[0].tensor_proto.string_val[0].decode().splitlines()
    titles = re.findall(r"<h2>(\w+ lines) <small>", (ocr_run[0] / "report.html").read_text())
    assert titles and sorted(titles) == sorted(shown.Tags()["images"])
    events = shown.Images(titles[0])
    assert [event.step for event in events] == [125, 250]
    assert Image.open(io.BytesIO(events[0].encoded_image_string)).size == (events[0].width, events[0].height)


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\x85", "\u2029"])
def test_a_captions_lines_are_drawn_as_separate_captions_are(separator):
    def draw(title, captions):
        return draw_contact_sheet([Gallery(title, [Picture(Image.new("RGB", (9, 9)), captions)])])

    assert draw(f"a{separator}b", {"": f"c{separator}d"}) == draw("a b", {"1": "c", "2": "d"})


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(is_terminal, messages, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    with process.tuned_process():
        progress = Progress(0, 100)
        progress.advance(10, ROW, 1.0)
        progress.log(10, ROW, 1.0)
        progress.close()
    assert ("\r" in screen.getvalue()) == is_terminal
    assert (f"step 10/100  {DESCRIPTION}\n" in screen.getvalue()) != is_terminal
    assert DESCRIPTION in messages.text
