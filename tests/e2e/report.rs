//! The data in `report.html`. `tests/report` clicks through the page itself.

use serde_json::{Value as Json, json};

use crate::corpus::corpus;
use crate::fixtures::{index, list};
use crate::scratch::Scratch;

fn data(scratch: &Scratch, folder: &str) -> Json {
    let page = scratch.text(&format!("{folder}/report.html"));
    serde_json::from_str(page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn every_job_writes_the_report_that_the_command_does_without_the_model() {
    let (scratch, _) = corpus();
    let jobs = [
        ("run", "--model tiny --prompt sea --max-tokens 3 --probe route-dump"),
        ("score", "--model tiny --input in.jsonl --format csv"),
        ("sweep", "--model tiny --input in.jsonl"),
        ("prune", "sweep --keep 5"),
        ("record", "--model tiny --prompt sea"),
        ("compare", "record record"),
        ("explain", "record record"),
    ];
    jobs.iter().for_each(|(job, flags)| _ = scratch.kengine(&format!("{job} {flags} --out {job}")).succeeds());
    std::fs::remove_dir_all(scratch.path("tiny")).unwrap();
    for (job, flags) in jobs {
        let (path, page) = (format!("{job}/report.html"), scratch.text(&format!("{job}/report.html")));
        assert!(page.contains(&format!(">kengine {job} {flags}</pre>")), "{job}");
        std::fs::remove_file(scratch.path(&path)).unwrap();
        scratch.kengine(&format!("report {job}")).succeeds();
        assert!(scratch.text(&path) == page, "{job}");
    }
    scratch.edit_json("run/run.json", |record| record["finished"] = false.into());
    scratch.kengine("report run").fails(&["unfinished"]);
}

#[test]
fn the_routes_are_those_of_the_tables_in_every_format() {
    let (scratch, text) = (Scratch::new(), "the sea <!--</script> 😀 é");
    let in_format = |format: &str| {
        let line =
            format!("run --model tiny --max-tokens 0 --probe route-dump --format {format} --out {format} --prompt");
        scratch.kengine(&line).arg(text).succeeds();
        data(&scratch, format)
    };
    let [page, others @ ..] = ["jsonl", "parquet", "csv"].map(in_format);
    assert!(others.iter().all(|other| other["routes"] == page["routes"]));
    let mut load = [[0; 7]; 3];
    scratch
        .lines("jsonl/route-dump/routes.jsonl")
        .iter()
        .for_each(|row| load[index(&row["layer"])][index(&row["expert"])] += 1);
    assert_eq!(page["routes"][0]["load"], json!(load));

    let bytes = |token: &Json| match &page["pieces"][token.to_string()] {
        Json::String(text) => text.clone().into_bytes(),
        bytes => list(bytes).iter().map(|byte| index(byte) as u8).collect(),
    };
    let spelt: Vec<u8> = list(&page["routes"][0]["passes"][0]["tokens"]).iter().flat_map(bytes).collect();
    assert_eq!(String::from_utf8(spelt).unwrap(), format!("<s>{text}"));
    assert!(!scratch.text("csv/report.html").contains("<!--</script>"));

    scratch.kengine("report jsonl --tokens 4").succeeds();
    let cut = &data(&scratch, "jsonl")["routes"][0];
    assert!(list(&cut["passes"][0]["tokens"]).len() == 4 && cut["load"] == json!(load));
}
