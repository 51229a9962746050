"""Text files in the encodings that editors and spreadsheets save."""

import gzip

import pytest

from covey import InputError
from covey.config import runfile
from covey.data.rows import Rows
from covey.data.source import Data

POLISH = ["Ile jabłek zostało Małgosi, jeśli zjadła pięć?", "Oblicz pole trójkąta o wysokości sześć."]
TEXTS = [
    ("cp1250", POLISH),
    ("cp1250", ["Kolik jablek zbývá, když tři sníš?", "Vypočítej obsah čtverce o straně pět."]),
    ("cp1250", ["Hány alma marad, ha kettőt megeszünk?", "Számítsd ki a négyszög területét, és egyszerűsítsd."]),
    ("cp1254", ["Sınıfta kaç öğrenci vardır?", "Ayşe üç elma aldı. İkisini yediğinde kaç tane kalır?"]),  # noqa: RUF001
    ("cp1251", ["Сколько яблок осталось на столе?", "Найдите площадь квадрата."]),
    ("cp1252", ["Que coûte un thé\xa0— «\xa0à emporter\xa0» — en été\xa0?", "Le prix est de 3 €."]),
    ("cp1252", ["Add ½ cup of “fine” sugar to the bowl.", "How much is left of £5 after that?"]),
    ("mac_roman", ["Wie viele Äpfel bleiben übrig?", "Berechne die Größe der Fläche für beide."]),
    ("gbk", ["小明有五个苹果。他吃了两个。还剩几个", "请计算这个正方形的面积。"]),
    ("cp932", ["りんごは全部でいくつありますか。", "この表の合計を計算してください。"]),
]
ENGLISH = ["How many apples are left on the table?"] * 8000


def saved(path, prompts, encoding):
    path.write_bytes("".join(f'"{text}"\r\n' for text in ("prompt", *prompts)).encode(encoding))
    return path


def prompts_in(path, **keys):
    return [row["prompt"] for _, row in Rows(Data(str(path), **keys))]


@pytest.mark.parametrize(("encoding", "prompts"), TEXTS, ids=[encoding for encoding, _ in TEXTS])
def test_a_code_page_is_recognised_and_reported(tmp_path, caplog, encoding, prompts):
    assert prompts_in(saved(tmp_path / "a.csv", prompts, encoding)) == prompts
    assert "a.csv is not UTF-8, and is read as" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1250"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    assert prompts_in(saved(tmp_path / "a.csv", ENGLISH + POLISH, encoding))[-2:] == POLISH


def test_a_compressed_file_is_decoded_alike(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(saved(tmp_path / "a.csv", POLISH, "cp1250").read_bytes()))
    assert prompts_in(tmp_path / "a.csv.gz") == POLISH


@pytest.mark.parametrize(
    "prompt",
    [
        "é",
        "\x1b[32mgreen\x1b[0m",
        "\x1b$B$3$s\x1b(B",  # ISO-2022-JP's escapes
        "+AGEAYgBj- ~{<:Ky2~}",  # UTF-7's and HZ's
        "<meta charset=windows-1251> é",
        "<meta charset=shift_jis> a\\b~",
        "é" * 123 + "ajustar data",  # "ustar " at byte 257 is the mark of a tar archive
        "x" * 53 + "👩" * 1000,  # characters that straddle the sampled blocks
    ],
    ids=lambda prompt: ascii(prompt)[:24],
)
def test_utf8_is_never_taken_for_something_else(tmp_path, caplog, prompt):
    for encoding in ("utf-8", "utf-8-sig"):
        assert prompts_in(saved(tmp_path / "a.csv", [prompt], encoding)) == [prompt]
    assert not caplog.text


def test_a_stray_byte_late_in_utf8_is_named_by_line(tmp_path):
    path = saved(tmp_path / "a.csv", POLISH * 50, "utf-8")
    path.write_bytes(path.read_bytes() + b"caf\xe9\r\n")
    with pytest.raises(InputError, match="line 102: this is not UTF-8"):
        prompts_in(path)


def test_a_named_encoding_is_for_the_files_that_are_not_unicode(tmp_path, caplog):
    for name, encoding in {"a": "cp852", "b": "utf-8", "c": "utf-16"}.items():
        saved(tmp_path / f"{name}.csv", POLISH, encoding)
    assert prompts_in(tmp_path, encoding="cp852") == POLISH * 3
    assert not caplog.text


def test_a_run_file_is_decoded_alike(tmp_path):
    (tmp_path / "run.yaml").write_bytes(f"data:\n  system: {' '.join(POLISH)}\n".encode("cp1250"))
    assert runfile.read(tmp_path / "run.yaml") == {"data": {"system": " ".join(POLISH)}}
