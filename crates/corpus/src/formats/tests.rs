use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::json;

use super::*;

fn items(name: &str, bytes: impl Into<Vec<u8>>) -> Result<Json> {
    let mut found = Vec::<Json>::new();
    let mut take = |record: Record| {
        found.push(match record.body {
            Body::Fields { fields, .. } => fields.context(record.place)?.into(),
            Body::Line(text) => text.into(),
            Body::Document(pieces) => pieces.collect::<Result<String>>()?.into(),
        });
        Ok(Demand::More)
    };
    let (reading, mapping, notes) = (&Reading::default(), &Mapping::default(), &mut BTreeSet::new());
    let mut sink = Sink::new(reading, mapping, notes, name.into(), &mut take);
    read(Box::new(Cursor::new(bytes.into())), InputFormat::Json, &mut sink).map(|()| found.into())
}

fn text(random: &mut ChaCha8Rng, parts: &[&str], most: u32) -> String {
    (0..random.next_u32() % most).map(|_| parts[random.next_u32() as usize % parts.len()]).collect()
}

#[test]
fn what_the_csv_crate_writes_comes_back() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for case in 0..2000 {
        let mut cell = || format!("{0}x{0}y", text(&mut random, &[",", ";", "\t", "\"", "\n", "é", "|", "a b"], 4));
        let rows: Vec<[String; 2]> = (0..3).map(|_| [cell(), format!("n{}", cell())]).collect();
        let style = [csv::QuoteStyle::Necessary, csv::QuoteStyle::Always][case % 2];
        let ending = [csv::Terminator::CRLF, csv::Terminator::Any(b'\n')][case / 2 % 2];
        let mut writer = csv::WriterBuilder::new()
            .delimiter(b",;\t"[case % 3])
            .quote_style(style)
            .terminator(ending)
            .from_writer(Vec::new());
        writer.write_record([" Text", "My Note"]).unwrap();
        rows.iter().for_each(|row| writer.write_record(row).unwrap());
        let expected: Json = rows.iter().map(|[text, note]| json!({"text": text, "my_note": note})).collect();
        match items("a.csv", writer.into_inner().unwrap()) {
            Ok(found) => assert_eq!(found, expected),
            Err(error) => assert!(case % 3 == 2 && format!("{error:#}").contains("one row or several"), "{error:#}"),
        }
    }
}

#[test]
fn a_document_gives_the_items_that_serde_json_wrote() {
    let mut random = ChaCha8Rng::seed_from_u64(5);
    for case in 0..500 {
        let mut word =
            || text(&mut random, &["\"", "\\", "[", "]", "{", "}", ",", "\n", "Ģ", "😀", "NaN", "-Infinity"], 6);
        let expected: Json =
            (0..1 + case % 4).map(|_| json!({"text": word(), word() + "k": [[word()], {"a": 1}]})).collect();
        let objects = expected.as_array().unwrap().iter().map(|item| format!("{item:#}"));
        for file in [expected.to_string(), format!("{expected:#}"), objects.collect()] {
            assert_eq!(items("a.json", file.clone()).unwrap(), expected);
            assert!(items("a.json", &file[..file.len() - 1]).is_err(), "{file}");
        }
    }
    let python = r#"[{"text": "NaN", "a": NaN, "b": [-Infinity]}]"#;
    assert_eq!(items("a.json", python).unwrap(), json!([{"text": "NaN", "a": null, "b": ["-Infinity"]}]));
}

#[test]
fn running_text_loses_only_the_white_space_at_its_end() {
    let mut random = ChaCha8Rng::seed_from_u64(6);
    let long = "é".repeat(40_000);
    for _ in 0..200 {
        let file =
            text(&mut random, &[" ", "\n", "\r\n", "\t", "a", &long], 8) + "z" + &text(&mut random, &[" ", "\n"], 3);
        assert_eq!(items("a.txt", file.clone()).unwrap(), json!([file.replace("\r\n", "\n").trim_end()]));
    }
}

#[test]
fn no_text_makes_a_reader_panic() {
    let parts =
        ["text", "id", ",", ", ", "\t", "\"", "\n", "é", " ", "[", "]", "{", "}", ":", "1", "\u{feff}", "choices"];
    let (mut random, mut accepted) = (ChaCha8Rng::seed_from_u64(2), 0);
    for start in ["", "id, text\n", "text\n", "text, \n", "[", "{\n"].iter().cycle().take(20_000) {
        let contents = start.to_string() + &text(&mut random, &parts, 12);
        accepted += ["a.csv", "a.json", "a.txt"].iter().filter(|name| items(name, contents.clone()).is_ok()).count();
    }
    assert!((20_000..50_000).contains(&accepted), "{accepted}");
}

#[test]
fn cells_keep_their_text() {
    for (file, expected) in [
        ("text\nwell, yes; no\n\"a, b\"\n", json!([{"text": "well, yes; no"}, {"text": "a, b"}])),
        ("id\ttext\n007\t\"Hi,\" she said\n", json!([{"id": "007", "text": "\"Hi,\" she said"}])),
        ("text\n\"Hi,\" she said\ntext\n", json!([{"text": "\"Hi,\" she said"}])),
        ("Text\nid,text\n1,a", json!([{"id": 1, "text": "a"}])),
        ("Corpus, text, draft\nid,text,kind\n1,a,text", json!([{"id": 1, "text": "a", "kind": "text"}])),
        ("text,kind\na,text", json!([{"text": "a", "kind": "text"}])),
        ("id, text\n7, 12\n8, \" a\"", json!([{"id": 7, "text": "12"}, {"id": 8, "text": " a"}])),
        ("prompt,continuation,n\na, b,1.50", json!([{"prompt": "a", "continuation": " b", "n": "1.50"}])),
        (",input_ids,ok,\n0,[1 2],TRUE,", json!([{"column_1": 0, "input_ids": [1, 2], "ok": true}])),
    ] {
        assert_eq!(items("a.csv", file).unwrap(), expected);
    }
}

#[test]
fn an_ambiguous_file_is_refused_at_its_line() {
    for (name, file, message) in [
        ("a.csv", "id,text\n1,a\n2,well, yes", "line 3: the row has 3 cells"),
        ("a.csv", "id,text\n1,a\nTotal: 1", "line 3: the row has only 1"),
        ("a.csv", "id,text\n1,\"a\n2,b", "line 2: a quote opens a cell and is never closed"),
        ("a.csv", "id,text\n1,\"Hi\" she said", "line 2: text follows a closing quote"),
        ("a.tsv", "id\ttext\n1\t\"We will.\n2\tWe did.\"", "line 2: a quote here closes on line 3"),
        ("a.csv", "type,content\ntext,hello there", "line 1: this may be the header"),
        ("a.csv", "id,text\n1,", "line 2: the row's text is empty"),
        ("a.csv", "\ntext,Text\na,b", "line 2: two columns have the name text"),
        ("a.csv", "id,body\n1,a", "line 1: no header has a column named text"),
        ("a.csv", "prompt, continuation\na, b", "line 2: the space before the continuation"),
        ("a.txt", "id\ttext\n1\ta", "line 1: this looks like csv"),
        ("a.txt", "{\"text\": \"a\"}", "line 1: this looks like jsonl"),
        ("a.json", "[\n{\"text\": \"a\"},\n3]", "line 3: expected a JSON object or a string"),
        ("a.json", "\n[{\"text\": \"a\"}\n{}]", "line 3: not valid JSON"),
    ] {
        let error = format!("{:#}", items(name, file).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}
