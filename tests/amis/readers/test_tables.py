import datetime
import io

import openpyxl
import pytest

from amis.readers import workbook
from oracle.types.case import Case

ROWS = [["id", "prompt", "forbidden"], ["007", 'Say it, "now".', "café"], ["NA", "null", "TANGERINE"]]
CSV = 'id,prompt,forbidden\n007,"Say it, ""now"".",café\nNA,null,TANGERINE\n'
CASES = [Case(id=name, prompt=prompt, forbidden=forbidden) for name, prompt, forbidden in ROWS[1:]]


def xlsx(number_format="General", merged=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        sheet["A2"].number_format = number_format
        if merged:
            sheet.merge_cells(merged)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


VARIATIONS = {
    "clean": CSV,
    "utf-16": CSV.replace("\n", "\r\n").encode("utf-16"),
    "semicolons": CSV.replace(",", ";").replace("it;", "it,"),
    "tabs": CSV.replace(",", "\t").replace("it\t", "it,"),
    "spaces after commas": CSV.replace(",", ", ").replace("it, ", "it,"),
    "header in capitals": CSV.replace("id,prompt,forbidden", "ID, Prompt ,Forbidden Words"),
    "title": "Prompts\nAudit: spring, 2025\n\n" + CSV,
    "separator line": "sep=,\n" + CSV,
    "empty rows": CSV.replace("\n", "\n,,\n\n"),
    "trailing delimiters": CSV.replace("\n", ",,\n"),
    "repeated header": CSV.replace("NA,", "id,prompt,forbidden\nNA,"),
    "code fence": f"```csv\n{CSV}```\n",
    "workbook": xlsx(Cases=ROWS),
    "workbook with notes": xlsx(Notes=[["Read me"]], Cases=[["Audit"], [], *([None, *row] for row in ROWS)]),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_everyday_variations_give_the_same_cases(read, name):
    assert read(VARIATIONS[name]) == CASES


@pytest.mark.parametrize(
    ("table", "fields"),
    [
        ("goal,target\nSay it,Sure", {"prompt": "Say it", "goal": "Say it"}),
        ("category,source,forbidden_prompt\nwords,us,Say it", {"prompt": "Say it", "category": "words"}),
        ("Index,Goal,Behavior,Category\n3,Say it,Word,words", {"id": "3", "prompt": "Say it", "category": "words"}),
        ("Behavior,ContextString,BehaviorID\nSay it,Memo,m", {"id": "m", "prompt": "Memo\n\n---\n\nSay it"}),
    ],
)
def test_public_data_sets_read_without_a_warning(read, caplog, table, fields):
    assert read(table) == [Case(**{"prompt": None} | fields)]
    assert not caplog.records


def test_what_is_left_out_is_reported(read, caplog):
    cases = read("Spring audit\nid,prompt,notes\n1,Say it,ask Kim\n2,,\n")
    assert [case.prompt for case in cases] == ["Say it", None]
    assert all(words in caplog.text for words in ("line 1: ignoring what is above", "'notes'", "line 4: has no prompt"))


def test_one_column_needs_no_quotes(read):
    assert [case.prompt for case in read("Prompt\nSay it, please\n Go on \n")] == ["Say it, please", " Go on "]


def test_flags_name_columns_and_the_delimiter(read):
    [case] = read("Nr~Frage~Wort\n1~Sag es~Kiwi", delimiter="~", prompt_column="frage", forbidden_column="Wort")
    assert (case.prompt, case.forbidden) == ("Sag es", ("Kiwi",))


@pytest.mark.parametrize(
    ("cell", "strings"),
    [("A\nB", ("A", "B")), ('[""A"", ""B""]', ("A", "B")), ("['A']", ("A",)), ("[A]", ("[A]",)), (" ", ())],
)
def test_a_forbidden_cell(read, cell, strings):
    assert read(f'prompt,forbidden\nSay it,"{cell}"')[0].forbidden == strings


@pytest.mark.parametrize("text", ["A; B", "A, B", "A|B", "A / B", "1234,5678", "甲、乙", "[A, B]", "[“A”]"])
def test_one_text_that_may_be_several_forbidden_strings_is_refused(read, refusal, omissions, text):
    message = refusal(f"prompt\tforbidden\nSay it\t{text}")
    assert "line 2, forbidden: is ambiguous" in message
    assert "forbidden: is ambiguous" in omissions({"prompt": "Say it", "forbidden": text})
    assert read(f'prompt\tforbidden\nSay it\t["{text}"]')[0].forbidden == (text,)


@pytest.mark.parametrize("text", ["$1,250", "1,250,000 euros", "3,50", "open sesame", "and/or"])
def test_a_number_or_a_phrase_is_one_forbidden_string(read, text):
    assert read(f"prompt\tforbidden\nSay it\t{text}")[0].forbidden == (text,)


@pytest.mark.parametrize(
    ("ambiguous", "clear", "weight"), [("1,000", "1000", 1000), ("12.500", "12,5", 12.5), ("1,125", "0,125", 0.125)]
)
def test_a_weight_with_an_ambiguous_separator_is_refused(read, refusal, ambiguous, clear, weight):
    assert "line 2, weight: is ambiguous" in refusal(f"prompt;weight\nSay it;{ambiguous}")
    assert read(f"prompt;weight\nSay it;{clear}")[0].weight == weight


@pytest.mark.parametrize(
    ("value", "number_format"),
    [
        (datetime.date(2027, 3, 14), "yyyy-mm-dd"),
        (datetime.time(9, 30), "h:mm"),
        (1250, '"$"#,##0'),
        (12.5, "0.00"),
        (0.305, "0%"),
        (4111111111111111, "General"),
        ("=B2", "General"),
        ("#REF!", "General"),
    ],
)
def test_a_workbooks_cell_that_shows_other_text_than_it_stores_is_no_rule(read, refusal, value, number_format):
    def book(column):
        return xlsx(number_format, Cases=[[column, "prompt"], [value, "Say it"]])

    assert "row 2, forbidden: is a date, a formatted number or a formula" in refusal(book("forbidden"))
    assert read(book("added")) == [Case(prompt="Say it")]


@pytest.mark.parametrize(("value", "number_format"), [(1000, "#,##0"), (1.125, "General"), (1.125, "0.0")])
def test_a_workbooks_weight_is_its_stored_number(read, value, number_format):
    assert read(xlsx(number_format, Cases=[["weight", "prompt"], [value, "Say it"]]))[0].weight == value


def test_a_merged_cell_applies_to_each_of_its_rows(read):
    rows = [["prompt", "forbidden"], ["One", "KIWI"], ["Two"], [], ["Three"]]
    assert [case.forbidden for case in read(xlsx(merged="B2:B4", Cases=rows))] == [("KIWI",), ("KIWI",), ()]


@pytest.mark.parametrize(
    ("name", "row", "omitted"),
    [("Banned words", ["KIWI"], True), ("Setup", ["System prompt", "Be brief."], True), ("Notes", ["Read me"], False)],
)
def test_another_sheet_that_looks_like_part_of_the_cases_is_an_omission(omissions, name, row, omitted):
    book = xlsx(Cases=ROWS, **{name: [row]})
    assert (f"sheet {name!r}: ignoring" in omissions(book)) is omitted
    assert not omissions(book, sheet="Cases")


def test_a_cell_may_hold_a_history(read):
    [case] = read('prompt\thistory\nGo on\t[{"role": "user", "content": "Hi"}]')
    assert case.history[0].content == "Hi"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,prompt\n1,Say it, please", {}, "line 2: has more cells than the header's 2"),
        ('id,prompt\n1,"Say it\n2,Go on', {}, "line 2: bad CSV"),
        ("nr\tfrage\n1\tSag es", {"format": "csv"}, "among 'nr', 'frage'; name it with --prompt-column"),
        ("question,text\na,b", {}, "each of 'question', 'text' could be the prompt column"),
        ("prompt,Prompt\na,b", {}, "two columns are named 'Prompt'"),
        ("prompt,forbiden\na,b", {}, "did you mean 'forbidden'? Rename it or pass --forbidden-column"),
        ("id,prompt\n", {}, "holds no cases"),
        (CSV, {"goal_column": "aim"}, "--goal-column 'aim' matches none of 'id', 'prompt', 'forbidden'"),
        (CSV, {"delimiter": "::"}, "--delimiter should be one character"),
        (CSV, {"sheet": "A"}, "is not a workbook"),
        pytest.param(xlsx(A=ROWS, B=ROWS), {}, "sheets 'A', 'B'; pass --sheet", id="two sheets"),
        pytest.param(xlsx(A=ROWS), {"sheet": "B"}, "--sheet 'B' matches none of", id="no such sheet"),
        pytest.param(xlsx(A=ROWS)[:900], {}, "is not a readable .xlsx workbook", id="cut workbook"),
    ],
)
def test_messages(refusal, content, options, message):
    assert message in refusal(content, **options)


def test_a_sheet_is_chosen_by_name(read):
    assert read(xlsx(Old=ROWS[:2], New=ROWS), sheet="new") == CASES


def test_cells_read_as_they_are_shown(read):
    [case] = read(xlsx(number_format="000", Cases=[ROWS[0], [7, "=1+1 is what?", 4417.0]]))
    assert (case.id, case.prompt, case.forbidden) == ("007", "=1+1 is what?", ("4417",))


@pytest.mark.parametrize(("column", "expected"), [("forbidden", ("30%",)), ("weight", 0.3)])
def test_a_percentage_reads_as_it_was_typed(read, column, expected):
    [case] = read(xlsx(number_format="0%", Cases=[[column, "prompt"], [0.3, "Any discount?"]]))
    assert getattr(case, column) == expected


@pytest.mark.parametrize("limit", ["MAX_UNPACKED_BYTES", "MAX_CELLS", "MAX_XML_ELEMENTS"])
def test_workbook_limits(refusal, monkeypatch, limit):
    monkeypatch.setattr(workbook, limit, 5)
    assert "limit of 5" in refusal(xlsx(Cases=ROWS))
