import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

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
