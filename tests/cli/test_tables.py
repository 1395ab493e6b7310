import pytest

from linlap.cli.csv_reader import read_table


@pytest.fixture
def read(tmp_path):
    def read(text, names, header=True, decimal_comma=False):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        table = read_table(tmp_path / "t.csv", names, header, decimal_comma)
        return table.without_totals().numbers(names).tolist()

    return read


@pytest.mark.parametrize(
    "body",
    ["0,5\n-12,75\n1\n", '"0,5"\n"-12,75"\n1\n', "0,5;\n-12,75;\n;\n1;\n", "0,5\n\n-1,275E1\n1,0"],
)
@pytest.mark.parametrize(
    ("top", "name"),
    [("", "1"), ("DEPTH", "depth"), ("Depth, m", "Depth, m"), ("Wells, 2024\n\nDepth", "Depth")],
)
def test_a_single_column_keeps_its_decimal_commas(read, top, name, body):
    text = f"{top}{';' * (';' in body)}\n{body}"
    assert read(text, [name], bool(top), decimal_comma=True) == [[0.5], [-12.75], [1]]


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("0,5;1,5\n2,5;3,5\n", ["1", "2"], [[0.5, 1.5], [2.5, 3.5]]),
        ("0,5\t1,5\n2,5\t3,5\n", ["1", "2"], [[0.5, 1.5], [2.5, 3.5]]),
        ('"0,5",1\n"2,5",3\n', ["1", "2"], [[0.5, 1], [2.5, 3]]),
        ('a,b\n"0,5",1\n2,3\n4,5\n', ["a", "b"], [[0.5, 1], [2, 3], [4, 5]]),
        ("a,b\n1,2\n3,4\n", ["a", "b"], [[1, 2], [3, 4]]),
    ],
)
def test_decimal_commas_beside_each_separator(read, text, names, values):
    assert read(text, names, names[0] == "a", decimal_comma=True) == values


def test_decimal_commas_without_the_option_are_refused(read):
    with pytest.raises(ValueError, match="give --decimal-comma"):
        read("depth\n0,5\n12,75\n", ["depth"])


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a,b,note\n7,8,x\n2,500,9,\n5,6,\n", 3),
        ("a,b,note\n2,500,9,\n3,100,4,\n5,6,x\n", 2),
        ("Wells\n\na,b,note,\n7,8,x,\n2,500,9,,\n5,6,,\n", 5),
        ("a,b,note,\n7,8,x\n2,500,9,\n5,6,\n", 3),
        ("a,b,note\n2,500,9,\n", 2),
        ("7,8,x\n2,500,9,\n5,6,\n", 2),
        ("7,8\n5,6\n2,500,9\n", 3),
    ],
)
def test_a_row_whose_cells_have_shifted_is_refused(read, text, line, separator):
    header = "note" in text
    with pytest.raises(ValueError, match=rf"row {line} has \d cells"):
        read(text.replace(",", separator), ["b" if header else "2"], header)


def test_separators_at_the_end_of_every_row_are_no_cells(read):
    assert read("a,b,,\n1,2,,\n3,4,,\n", ["b"]) == [[2], [4]]
    with pytest.warns(UserWarning, match="that the header lacks"):
        assert read("a,b\n1,2,\n3,4,\n", ["b"]) == [[2], [4]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", ["", "e"])
def test_a_row_that_equals_the_sum_is_data_without_a_label(read, label):
    rows = ["a,1,2", "b,2,3", "c,3,5", f"{label},6,10"]
    for ordered in (rows, rows[::-1]):
        assert len(read("\n".join(["id,x,y", *ordered]), ["x", "y"])) == 4
