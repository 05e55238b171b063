//! `--show-tokens`, which the jobs that read items take in place of their work.

use anyhow::Result;
use kengine_base::{counted, printable};
use kengine_store::label_text;
use kengine_store::plan::Plan;
use kengine_study::preview::{ItemPreview, SequencePreview, preview};

use super::Context;

pub fn show(plan: &Plan, json: bool, Context { session, terminal, .. }: &Context) -> Result<()> {
    let preview = preview(session, plan)?;
    if json {
        return terminal.print_json(&preview);
    }
    let mut paragraphs = Vec::new();
    for ItemPreview { id, place, answer, sequences } in &preview.items {
        let place = place.as_ref().map_or(String::new(), |place| format!(" ({place})"));
        for (index, sequence) in sequences.iter().enumerate() {
            let choice = match answer {
                Some(right) if *right == index => format!(", choice {index}, which is right"),
                Some(_) => format!(", choice {index}"),
                None => String::new(),
            };
            paragraphs.push(describe(&printable(&format!("Item {}{place}{choice}", label_text(id))), sequence));
        }
    }
    terminal.print(&paragraphs.join("\n\n"));
    Ok(())
}

fn describe(title: &str, SequencePreview { input_ids, prompt_length, context, scored }: &SequencePreview) -> String {
    let (context_ids, scored_ids) = input_ids.split_at(*prompt_length);
    let part = |name: &str, text: &Option<String>, ids: &[u32]| {
        // The quotes show a space at either end.
        let text = text.as_ref().map_or(String::new(), |text| format!("\"{}\"\n{:11}", printable(text), ""));
        format!("\n  {name:9}{text}{ids:?}")
    };
    let tokens = counted(input_ids.len(), "token");
    if scored_ids.is_empty() {
        return format!("{title}: {tokens}{}", part("prompt", context, context_ids));
    }
    let parts = part("context", context, context_ids) + &part("scored", scored, scored_ids);
    format!("{title}: {tokens}, {} scored{parts}", scored_ids.len())
}
