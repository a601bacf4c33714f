import csv
import json
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.errors import BadFileError
from mlassay.history.importing import IMPORT_LIMIT, read_csv
from mlassay.history.series import load_history
from mlassay.history.spellings import CellError, read_dates, read_numbers
from perf_samples import stepped

HEADER = "date,benchmark,ms\n"
MEANT = [(date(2026, 3, 2), "unet", 1206.5), (date(2026, 3, 25), "vae, f16", 12.0)]


@pytest.fixture
def read(tmp_path):
    def read_text(text, **options):
        (path := tmp_path / "times.csv").write_bytes(text.encode())
        found = read_csv(path, **options).measurements
        return [(time.date(), name, ms) for time, name, ms in found]

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        HEADER + '2026-03-02,unet,1206.5\n2026-03-25,"vae, f16",12',
        '\ufeffDate,Benchmark,MS\r\n3/2/2026,unet,"1,206.50"\r\n'
        '3/25/2026,"vae, f16",12.00\r\n,,\r\n',
        "sep=;\ndate;benchmark;ms\n02.03.2026;unet;1.206,5\n25.03.2026;vae, f16;12\n",
        "date;benchmark;ms\r02/03/26;unet;1\u202f206,5\r25/03/26;vae, f16;12\r",
        "Nightly times\n\nms\tnote\tbenchmark\tdate\n1206.5 ms\t\tunet\t2-Mar-26\n"
        "12\tnew\tvae, f16\tMarch 25th, 2026\n",
        'date, benchmark, ms\n2026/3/2 1:05 AM, unet , 1.2065E3\n# note\n46106, "vae, f16", 12\n',
        'date,benchmark,Time (s)\n2026-03-02,unet,1.2065\n2026-03-25,"vae, f16",0.012\n',
        'date,benchmark,latency_\u00b5s\n2026-03-02,unet,1206500\n2026-03-25,"vae, f16",12000\n',
        'date,benchmark,time\n2026-03-02,unet,1.2065 sec\n2026-03-25,"vae, f16",12e6ns\n',
        'date,benchmark,value,unit\n2026-03-02,unet,1.2065,s\n2026-03-25,"vae, f16",12,ms\n',
        HEADER + "2026-03-01T23:30:00-05:00,unet,1206.5\n2026-03-03,unet,n/a\n"
        f'{HEADER}2026-03-25,"vae, f16",\uff11\uff12\n',
    ],
)
def test_sheets_as_people_save_them(read, text):
    assert read(text) == MEANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "01/02/2026,a,1\n", ":2: '01/02/2026' may have .* give --date-order"),
        (HEADER + '2026-01-01,a,"1,234"\n', ":2: '1,234' may have .* give --decimal-mark"),
        ("date;benchmark;ms\n2026-01-01;a;1.234\n", "give --decimal-mark"),
        (HEADER + "25/01/2026,a,1\n01/25/2026,a,1\n", ":3: .* not a date in the order dmy"),
        (HEADER + "26-03-24,a,1\n", ":2: '26-03-24' may have the year .* give --date-order"),
        (HEADER + "26.03.01,a,1\n26.03.02,a,1\n", ":2: '26.03.01' may have the year"),
        (HEADER + "2026-03-01,a,1\n2206-03-02,a,1\n", ":3: '2206-03-02' is far in the future"),
        (HEADER + "2026-02-30,a,1\n", ":2: '2026-02-30' is not a date"),
        (HEADER + "Mar 2026,a,1\n", ":2: 'Mar 2026' is not a date"),
        (HEADER + "25 Mar,a,1\n", ":2: '25 Mar' is not a date"),
        (HEADER + "020326,a,1\n", ":2: '020326' is not a date"),
        (HEADER + "10:00 02/03/2026,a,1\n", ":2: '10:00 02/03/2026' is not a date"),
        (HEADER + "2026-03-02 10:00 EST,a,1\n", ":2: .* has the time zone EST"),
        (HEADER + "2026-01-01,a,12,5\n", ":2: has more cells than the header"),
        (HEADER + '2026-01-01,a,1.5\n2026-01-02,a,"1,5"\n', ":3: '1,5' is not a time"),
        (HEADER + "2026-01-01,a,0\n", ":2: '0' is not a time above zero"),
        (HEADER + "2026-01-01,a,2 fps\n", ":2: '2 fps' is not a time"),
        (HEADER + "2026-01-01,,1\n", ":2: has a time, but no benchmark"),
        (HEADER + '2026-01-01,"a,1\n2026-01-02,a,1\n', ":2: a quote opens here"),
        ("date,benchmark,items/s\n2026-01-01,a,1\n", "columns date, benchmark and a time"),
        ("date,benchmark,time\n2026-01-01,a,1\n", ":2: '1' has no unit: give --unit"),
        ("date,benchmark,time,unit\n2026-01-01,a,1,kg\n", ":2: 'kg' is not a unit of time"),
        ("date,benchmark,cpu_us,wall_us\n", "'cpu_us' and 'wall_us' may each be the time"),
        ("date,benchmark,ms,ms\n", "two columns named 'ms'"),
        (HEADER, "has no times"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(read, text, message):
    with pytest.raises(BadFileError, match=message):
        read(text)


def test_options_settle_what_the_sheet_does_not(read):
    text = "date;benchmark;ms\n01/02/2026;a;1.234\n"
    assert read(text, date_order="dmy", decimal_mark=",") == [(date(2026, 2, 1), "a", 1234)]
    assert read(text, date_order="mdy", decimal_mark=".") == [(date(2026, 1, 2), "a", 1.234)]
    assert read(HEADER + "26-03-04 2:00,a,1", date_order="ymd") == [(date(2026, 3, 4), "a", 1)]


@pytest.mark.parametrize(
    "cell",
    [
        "2026/03/02-08:00:00",
        "2026. 3. 2. 8:00",
        "02.03.26 8:00 UTC",
        "Mon Mar 02 2026 10:00:00 GMT+0200",
        "2 March 2026, 3:00 AM -05:00",
    ],
)
def test_times_with_zones_and_the_year_anywhere(cell):
    assert read_dates([cell], "dmy") == {cell: datetime(2026, 3, 2, 8, tzinfo=UTC)}


def test_a_unit_can_be_given_but_not_against_the_header(read):
    assert read("date,benchmark,time\n2026-01-01,a,2\n", unit="s")[0][2] == 2000
    with pytest.raises(BadFileError, match="says ms, but --unit says s"):
        read(HEADER + "2026-01-01,a,2\n", unit="s")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(IMPORT_LIMIT + 1)
    with pytest.raises(BadFileError, match="larger than the limit"):
        read_csv(path)


def test_a_growing_sheet_can_be_imported_again_and_checked(command, tmp_path):
    rows = [(date(2026, 1, 1) + timedelta(n), "unet", ms) for n, ms in enumerate(stepped())]

    def import_first(count):
        with (tmp_path / "times.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("date", "benchmark", "ms"), *reversed(rows[:count])])
        return command("history", "import", "times.csv", "--history", "h").out

    assert "added 25 times" in import_first(25)
    assert "added 15 times, 25 already there" in import_first(40)
    assert "added 0 times, 40 already there" in import_first(40)
    (found,) = json.loads(command("history", "check", "--history", "h", "--json").out)
    assert (found["benchmark"], found["date"]) == ("unet", "2026-01-31")


@pytest.mark.parametrize("together", [False, True])
def test_exports_that_overlap_count_each_run_once(command, tmp_path, together):
    (tmp_path / "a.csv").write_text(HEADER + "2026-03-01,a,10.4\n2026-03-02,a,11\n")
    later = "2026-03-01 22:00,a,10.43\n2026-03-02 02:00,a,11\n2026-03-02 09:00,a,12\n"
    (tmp_path / "b.csv").write_text(HEADER + later)
    for files in [["a.csv", "b.csv"]] if together else [["a.csv"], ["b.csv"]]:
        said = command("history", "import", *files, "--history", "h").out
    assert together or "added 1 time, 2 already there" in said
    (series,) = load_history(tmp_path / "h").series.values()
    assert list(series.values) == [10.4, 11, 12]


def test_a_bad_row_imports_nothing(command, tmp_path):
    (tmp_path / "times.csv").write_text(HEADER + "2026-01-01,a,1\n2026-01-02,a,slow\n")
    assert command("history", "import", "times.csv", "--history", "h").code == 4
    assert not (tmp_path / "h").exists()


@given(
    st.lists(st.dates(date(2000, 1, 1), date(2060, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%a, %d %b %Y", "%Y%m%d"]),
)
def test_a_date_is_read_rightly_or_not_at_all(days, form):
    meant = {day.strftime(form): datetime(*day.timetuple()[:3], tzinfo=UTC) for day in days}
    if "/" in form and all(day.day <= 12 for day in days) and any(d.day != d.month for d in days):
        with pytest.raises(CellError, match="--date-order"):
            read_dates(meant, None)
    else:
        assert read_dates(meant, None) == meant


@given(st.integers(1, 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_with_any_grouping(hundredths, marks):
    cell = f"{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert read_numbers([cell], None, None) == {cell: hundredths / 100}


@given(st.text(',;"\n\r\0 .:/-0123456789ae²', max_size=40))
def test_any_text_is_read_or_refused_with_a_message(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes((HEADER + text).encode())
    try:
        good = all(found.ms > 0 for found in read_csv(path).measurements)
    except BadFileError as error:
        good = str(error).startswith(str(path))
    assert good
