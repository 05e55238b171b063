//! Kimi's tokenizer, against the tiktoken library.

use serde_json::{Value as Json, json};

use crate::fixtures::{self, list};
use crate::scratch::Scratch;

pub fn add_tokenizer(scratch: &Scratch, model: &str) {
    for file in ["tiktoken.model", "tokenizer_config.json"] {
        scratch.write(&format!("{model}/{file}"), std::fs::read(fixtures::path("tokenizers/kimi").join(file)).unwrap());
    }
}

fn tokenizer() -> kengine_engine::Tokenizer {
    let scratch = Scratch::new();
    scratch.add_model("kimi_k2");
    add_tokenizer(&scratch, "kimi_k2");
    kengine_engine::Description::of_folder(&scratch.path("kimi_k2")).unwrap().text.tokenizer().unwrap().unwrap()
}

#[test]
fn text_is_cut_as_tiktoken_cuts_it_and_comes_back_whole() {
    let (tokenizer, facts) = (tokenizer(), fixtures::facts("tiktoken"));
    assert!(list(&facts["cases"]).len() > 100 && !tokenizer.is_amended());
    for case in list(&facts["cases"]) {
        let text = case["text"].as_str().unwrap();
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(json!(ids), case["ids"], "{text:?}");
        assert_eq!(tokenizer.spell(&ids).unwrap(), text);
    }
}

#[test]
fn a_damaged_or_foreign_file_is_refused() {
    let scratch = Scratch::new();
    scratch.add_model("kimi_k2");
    add_tokenizer(&scratch, "kimi_k2");
    let (file, score) =
        (scratch.text("kimi_k2/tiktoken.model"), || scratch.job("score --model kimi_k2 --prompt A1B2C"));
    let (lines, nll): (Vec<&str>, Json) = (file.lines().collect(), score().summary()["nll"].clone());
    scratch.write("kimi_k2/tiktoken.model", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")));
    assert_eq!(score().summary()["nll"], nll);
    for (damaged, cause) in [
        (lines[..lines.len() - 1].join("\n"), "cut short"),
        (lines[1..].join("\n"), "gap"),
        (format!("{file}{}", lines[0]), "repeats the rank 0"),
        (format!("not base64\n{file}"), "line 1"),
        (String::new(), "a byte has no token"),
    ] {
        scratch.write("kimi_k2/tiktoken.model", damaged);
        score().fails(&["tiktoken.model is damaged", cause]);
    }
    scratch.edit_json("kimi_k2/tokenizer_config.json", |config| config["tokenizer_class"] = json!("Other"));
    score().fails(&["tokenizer_class"]);
}
