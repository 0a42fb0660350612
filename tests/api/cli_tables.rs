//! `tensorkiln run` on CSV files.

use std::fs;

use crate::cli::{command, said};
use crate::onnx::bytes;
use crate::tabular::PIPELINE;

const SUM: &str = "input x f32[n,2]\n y = ml.LinearRegressor(x) coefficients=[1.0,10]\n output y";

/// The status, stdout and stderr of scoring `table`.
fn score(model: &str, table: impl AsRef<[u8]>, flags: &str) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.onnx"), bytes(model)).unwrap();
    fs::write(folder.path().join("t.csv"), table).unwrap();
    let ran = command(folder.path(), format!("run model.onnx --inputs t.csv {flags}").trim())
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (ran.status.code().unwrap(), text(ran.stdout), text(ran.stderr))
}

#[test]
fn a_table_as_spreadsheets_save_it_gives_the_clean_one_s_result() {
    let clean = "colour,size_cm\nred,1.25\nred,1000.5\ngrün,\n";
    let wanted = "label,p_small,p_=big\nsmall,0.75,0.25\n'=big,0.25,0.75\nsmall,1.0,0.0\n";
    let utf16 = Vec::from_iter(
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes),
    );
    let tables = [
        clean,
        "\u{feff}colour,size_cm\r\nred,1.25\r\nred,1000.5\r\ngrün,#N/A",
        "colour,size_cm\rred,1.25\rred,1000.5\rgrün,\r",
        "sep=;\r\ncolour;size_cm\r\nred;1,25\r\nred;1.000,5\r\ngrün;\r\n;\r\n;\r\n",
        "\n\"id\",Size cm, colour ,,\n1, 1.25 , red,,\n  \n2,\"1,000.5\",red,,\n3,NaN,grün,,\n\n",
    ];
    for table in tables.iter().map(|table| table.as_bytes()).chain([&utf16[..]]) {
        let (status, out, errors) = score(PIPELINE, table, "");
        assert_eq!((status, &*out), (0, wanted), "{}: {errors}", String::from_utf8_lossy(table));
    }
}

#[test]
fn what_cannot_be_read_is_named_with_its_line() {
    let strict = PIPELINE.replace("'grün']", "'grün'] zeros=0");
    let cases: [(&str, &[u8], &str); 11] = [
        (SUM, b"", "the file is empty"),
        (SUM, b"a,b\n", "no rows"),
        (SUM, b"1.5,2\n3,4\n", "the first line holds numbers"),
        (SUM, b"Report\na,b\n1,2\n", "takes 2 columns, in order, but the header has 1"),
        (SUM, b"a,b\r\n1,2\r\n\r\n3\r\n", "line 4 has 1 cells, but the header has 2"),
        (SUM, b"a,b\n1,2\n3,5%\n", "line 3, column \"b\": \"5%\" is not a number"),
        (SUM, b"a;b\n1,250;2\n", "can be read in two ways"),
        (SUM, b"a;b\n1,5;2.5\n", "\"2.5\" is not a number with the table's decimal mark"),
        (PIPELINE, b"colour,size\nred,1\n", "there is no column \"size_cm\""),
        (PIPELINE, b"colour,size_cm\ngr\xfcn,1\n", "near line 2 is not UTF-8"),
        (&strict, b"colour,size_cm\nred,1\nred,1\nteal,1\nred,1\n", "line 4: OneHotEncoder"),
    ];
    for (model, table, cause) in cases {
        let (status, _, errors) = score(model, table, "");
        assert!(status == 1 && errors.contains(cause), "{cause}: {errors}");
    }
    assert_eq!(score(SUM, "a;b\n1,250;2\n", "--decimal-comma").1, "y\n21.25\n");
}

#[test]
fn no_row_is_lost_or_moved() {
    let one = "input x f32[n]\n y = Neg(x)\n output y";
    assert_eq!(score(one, "x\r\n1\r\n\r\n\r\n2", "").1, "y\n-1.0\n\"\"\n\"\"\n-2.0\n");
    assert_eq!(score(one, "x\n1\n\n2", "").1, "y\n-1.0\n\"\"\n-2.0\n");
    let (_, out, notes) = score(SUM, ",a,b\n0,1,2\n,,\n2,3,4\n", "");
    assert!(out == "y\n21.0\n\"\"\n43.0\n" && notes.contains("from line 3 on"), "{out} {notes}");
    assert_eq!(
        score(&SUM.replace("[n,", "[2,"), "a,b\n1,2\n3,4\n5,6\n", "").1,
        "y\n21.0\n43.0\n65.0\n"
    );
    let (_, _, notes) = score(PIPELINE, "colour,size_cm\nteal,1\n", "");
    assert!(notes.contains("\"teal\" in line 2"), "{notes}");
}

#[test]
fn a_long_table_goes_in_batches_unless_its_rows_read_each_other() {
    let table = String::from_iter((0..100_000).map(|row| format!("{row},1\n")));
    let out = score(SUM, format!("a,b\n{table}"), "").1;
    assert!(
        out.lines()
            .skip(1)
            .map(|line| line.parse::<f32>().unwrap())
            .eq((10..100_010).map(|it| it as f32))
    );
    let relative = "input x f32[n,2]\n const rows i64[1] 0\n most = ReduceMax(x, rows)\n y = Sub(most, x)\n output y";
    assert_eq!(score(relative, format!("a,b\n{table}"), "").1.lines().nth(1), Some("99999.0,0.0"));
}

#[test]
fn results_replace_a_file_only_when_whole_and_never_the_table() -> tensorkiln::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = |name: &str| folder.path().join(name);
    fs::write(path("model.onnx"), bytes(SUM))?;
    fs::write(path("t.csv"), "a,b\n1,2\n")?;
    fs::write(path("bad.csv"), "a,b\n1,x\n")?;
    said(folder.path(), "run model.onnx --inputs t.csv --outputs out", 0);
    said(folder.path(), "run model.onnx --inputs bad.csv --outputs out/outputs.csv", 1);
    assert_eq!(fs::read_to_string(path("out/outputs.csv"))?, "y\n21.0\n");
    assert!(
        said(folder.path(), "run model.onnx --inputs t.csv --outputs t.csv", 1)
            .contains("own inputs")
    );
    Ok(())
}
