import csv
import errno
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import linlap
from linlap.files import storage

NEW = "Depth,Load\n150,0.5\n420,0.25\n"


def lines(count=40):
    generator = np.random.default_rng(0)
    depth, load = generator.uniform(0, 600, count), generator.uniform(0, 1, count)
    price = truth(depth, load) + 3 * generator.normal(size=count)
    rows = [f"{d:.2f},7,{w:.3f},{p:.2f}" for d, w, p in zip(depth, load, price, strict=True)]
    return ["Depth,Site,Load,Price", *rows, rows[0]]


def truth(depth, load):
    return 5e6 + 100 * np.sin(depth / 100) + 40 * load


def fit_and_predict(run, text, *options, new=NEW):
    Path("train.csv").write_bytes(text.encode())
    Path("new.csv").write_text(new)
    run("gp", "fit", "train.csv", "--samples", 2, *options)
    return run("gp", "predict", "gp.safetensors", "new.csv", "--level", 0.99)


def test_predicts_in_the_datas_units_with_a_constant_column_and_a_repeated_row(run):
    rows = list(csv.DictReader(io.StringIO(fit_and_predict(run, "\n".join(lines())))))
    for row, expected in zip(rows, truth(np.array([150, 420]), np.array([0.5, 0.25])), strict=True):
        assert float(row["lower_99"]) < expected < float(row["upper_99"])
        assert 1.5 < float(row["total_std"]) < 6
    summary = json.loads(run("gp", "fit", "train.csv", "--json"))
    assert summary["constant_columns"] == ["Site"] and summary["rows"] == 41
    assert summary["lengthscales"]["Depth"] > 50


def test_tiny_noise_interpolates(run):
    text = "x,y\n" + "".join(f"{x},{x * x}\n" for x in [0, 1, 2, 2, 3, 4])
    output = fit_and_predict(run, text, "--noise-std", 1e-12, new="x\n3\n")
    assert float(next(csv.DictReader(io.StringIO(output)))["mean"]) == pytest.approx(9, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n") + "\r\n,,,\r\n", []),
        (lambda text: "Prices, 2024\n\n" + text, ["--target", " PRICE"]),
        (lambda text: "Exported,Monday\n" + text, []),
        (lambda text: "Prices,,,\n" + text.lower().replace("\n", ",\n"), []),
        (lambda text: text.replace(",", "\t"), []),
        (lambda text: text.replace(",", ";").replace(".", ","), ["--decimal-comma"]),
        (lambda text: "Id," + text.replace("\n", '\n"a, b",'), ["--ignore", "id"]),
        (lambda text: "Id," + text.replace("\n", '\n"a;b;c",'), ["--ignore", "id"]),
        (lambda text: "Id," + text.replace("\n", '\n"two,\nlines",'), ["--ignore", "id"]),
        (lambda text: "\n".join(f"{i or ''},{row}" for i, row in enumerate(text.split())), []),
        (lambda text: "Unnamed: 0," + text.replace("\n", "\n5,"), []),
        (lambda text: "Notes," + text.replace("\n", "\n,"), []),
    ],
)
def test_tables_as_people_save_them_give_the_same_result(run, change, options):
    text = "\n".join(lines(12))
    shuffled = "note;LOAD;depth\n=1+1;0.5;150\n;0.25;420\n"
    assert fit_and_predict(run, change(text), *options, new=shuffled) == fit_and_predict(run, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a,b\n1,2\n\n3,n/a\n", "row 4, column 'b': 'n/a' is not a finite number"),
        (b"a,b\n1,2\n,4\n", "row 3, column 'a' is empty"),
        (b"a,b\n1,2\n3\n", "row 3, column 'b' is empty"),
        (b"a,b\n1,2\n3,nan\n", "row 3, column 'b': 'nan'"),
        (b"a,b\n1,2\n3,4,5\n", "column 3 has a value in row 3"),
        (b"a;b\n1,5;2\n", "give --decimal-comma"),
        (b"1,2\n3,4\n", "--no-header"),
        (b"a,a,b\n1,2,3\n", "several columns named 'a'"),
        (b"a b\n1 2\n", "no input columns"),
        (b"a,b\n1,2\n1,3\n", "the same inputs"),
        (b'a,b,c\n1,2,"x\n3,4,y\n', "row 2 has a quote that is not closed"),
        (b'a,b,c\n1,2,x\n3,4,"y\n5,6,7"\n8,9,z\n', "row 3 has a quote"),
        (b"id,a,,b\nx,1,2,3\ny,4,5,6\n", "column 3 has a value in row 2"),
        (b"a,b\n", "no rows"),
        (b"", "is empty"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(run, text, message):
    Path("t.csv").write_bytes(text)
    assert message in run("gp", "fit", "t.csv", fails=True)
    assert not Path("gp.safetensors").exists()


def test_no_header_a_missing_column_and_overwriting_the_table(run):
    Path("t.csv").write_text("0,0\n1,1\n2,4\n3,9\n")
    run("gp", "fit", "t.csv", "--no-header")
    run("gp", "predict", "gp.safetensors", "t.csv", "--no-header", "--out", "p.csv")
    assert len(Path("p.csv").read_text().splitlines()) == 5
    Path("new.csv").write_text(NEW)
    assert "no column named '1'" in run("gp", "predict", "gp.safetensors", "new.csv", fails=True)
    assert "other files" in run("gp", "fit", "t.csv", "--out", "t.csv", fails=True)


def test_a_state_file_resumes_its_own_table_only(run):
    text, options = "\n".join(lines()), ["--solver", "cg", "--state", "state"]
    first, again = (
        np.loadtxt(io.StringIO(fit_and_predict(run, text, *options)), delimiter=",", skiprows=1)
        for _ in range(2)
    )
    np.testing.assert_allclose(again, first, rtol=0, atol=0.5)
    Path("train.csv").write_text("\n".join(lines(30)))
    assert "another fit" in run("gp", "fit", "train.csv", *options, fails=True)


@pytest.mark.parametrize(
    ("last", "rows", "message"),
    [
        ("Total,10,30", 4, "row 6: totals or means"),
        ("Summe,10,30", 4, "row 6: totals or means"),
        ("Total,,30\nAverage,2.5,7.5", 4, "row 6, 7: totals or means"),
        ("Summe,10,30\nMittel,2.5,7.5", 4, "row 6, 7: totals or means"),
        ("Avg.,2.5,7.5", 4, "row 6: totals or means"),
        ("Total,5,25", 5, "labelled as totals, but kept"),
    ],
)
def test_a_row_of_totals(run, last, rows, message):
    Path("t.csv").write_text(f"id,a,b\nw,1,1\nx,2,4\ny,3,9\nz,4,16\n{last}\n")
    with pytest.warns(UserWarning, match=message):
        assert json.loads(run("gp", "fit", "t.csv", "--ignore", "id", "--json"))["rows"] == rows


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (",0,1\n0,1,1\n1,2,4\n2,3,9\n3,4,16\nmean,2.5,7.5\n", 4),  # pandas, from an array
        (",a,b\nGesamt,10,30\n0,1,1\n1,2,4\n2,3,9\n3,4,16\n", 4),
        (",a,b\n0,1,1\n1,2,4\n2,3,9\n3,4,16\n4,2.5,7.5\n", 5),  # a design's centre is data
    ],
)
def test_totals_beside_an_index(run, text, rows):
    Path("t.csv").write_text(text)
    with pytest.warns(UserWarning):
        assert json.loads(run("gp", "fit", "t.csv", "--json"))["rows"] == rows


def test_columns_keep_their_numbers_beside_an_empty_one(run):
    Path("t.csv").write_text("0,,1,0\n1,,0,1\n2,,1,4\n3,,0,9\n")
    summary = json.loads(run("gp", "fit", "t.csv", "--no-header", "--target", 4, "--json"))
    assert list(summary["lengthscales"]) == ["1", "3"]


def test_a_fit_that_cannot_be_saved_is_kept_elsewhere(run, monkeypatch, tmp_path):
    def save_file(tensors, path, metadata):
        if tmp_path / "spare" not in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        safetensors.torch.save_file(tensors, path, metadata)

    (tmp_path / "spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spare"))
    monkeypatch.setattr(storage, "save_file", save_file)
    Path("t.csv").write_text("\n".join(lines(8)))
    Path("gp.safetensors").write_text("earlier")
    message = run("gp", "fit", "t.csv", fails=True)
    assert "disk is full" in message and Path("gp.safetensors").read_text() == "earlier"
    assert linlap.gp.load(message.split("saved as ")[1][:-1]).notes["target"] == "Price"


def test_a_column_of_known_noise_is_no_input_and_discounts_its_rows(run):
    rows = [f"{line},3" for line in lines()[1:]] + ["150,7,0.5,0,1e9"]
    text = "\n".join(["Depth,Site,Load,Price,Error", *rows])
    found = fit_and_predict(run, text, "--noise-column", "error")
    assert linlap.gp.load("gp.safetensors").notes["inputs"] == ["Depth", "Load"]
    first = next(csv.DictReader(io.StringIO(found)))
    assert float(first["mean"]) == pytest.approx(truth(150, 0.5), abs=8)


def test_a_file_of_version_2_still_numbers_only_the_columns_that_hold_anything(run):
    x = np.linspace(0, 1, 9)[:, None]
    posterior = linlap.gp.fit(linlap.kernels.RBF(1.0, 1.0), x, x[:, 0], noise_std=0.01)
    posterior.notes = {"inputs": ["1"], "target": "2"}
    posterior.save("gp")
    Path("new.csv").write_text(",0.5,7\n,0.25,7\n")
    assert "no column named '1'" in run("gp", "predict", "gp", "new.csv", "--no-header", fails=True)
    storage.write("gp", "gaussian process", 2, *storage.read("gp", "gaussian process", 3)[:2])
    rows = csv.DictReader(io.StringIO(run("gp", "predict", "gp", "new.csv", "--no-header")))
    assert [float(row["mean"]) for row in rows] == pytest.approx([0.5, 0.25], abs=0.01)
