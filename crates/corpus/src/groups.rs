//! Groups items by the values of their labels, so that figures can be reported by label.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use kengine_base::setting::BY;
use kengine_store::{Correction, label_text};

use crate::Corpus;
use crate::source_reader::SOURCE;

/// The most distinct values in a label that the user asks to group by.
const MAX_VALUES: usize = 1000;

/// A label with more values than this is more likely a note on each item than a category.
const MAX_VALUES_UNASKED: usize = 64;

pub struct Group {
    pub label: String,
    /// The label's value, or `None` for the group of items that lack the label.
    pub value: Option<String>,
    pub items: Vec<usize>,
}

impl Corpus {
    pub fn groups_by(&mut self, labels: &[String]) -> Result<Vec<Group>> {
        let known = self.label_names();
        // Column names were lower-cased when they were read, so accept the file's own spelling too.
        let as_known = |label: &String| {
            Some(super::names::plain(label)).filter(|plain| !known.contains(label) && known.contains(plain))
        };
        let labels = &labels.iter().map(|label| as_known(label).unwrap_or(label.clone())).collect::<Vec<_>>();
        for (index, label) in labels.iter().enumerate() {
            ensure!(!labels[..index].contains(label), "{BY} {label} is given twice");
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            ensure!(self.label_names().contains(label), "{BY} {label}: no item has that label; they have {known}");
        }
        let mut all = Vec::new();
        for (label, groups) in labels.iter().zip(self.sort(labels, MAX_VALUES)?) {
            let Some(groups) = groups else { bail!("{BY} {label}: the label has more than {MAX_VALUES} values") };
            all.extend(groups);
        }
        Ok(all)
    }

    /// Groups the items by every label that looks like a category.
    pub fn groups(&mut self) -> Result<Vec<Group>> {
        let labels = self.label_names();
        let sorted: Vec<Vec<Group>> = self.sort(&labels, MAX_VALUES_UNASKED)?.into_iter().flatten().collect();
        let sources = sorted.iter().flatten().filter(|group| group.label == SOURCE);
        let sources: Vec<Vec<usize>> = sources.map(|group| group.items.clone()).collect();
        // A label that differs for every item would only repeat the table of items. The inputs that lack it do not count.
        let is_unique = |groups: &Vec<Group>| {
            let is_whole_inputs = |group: &Group| {
                let is_within = |items: &&Vec<usize>| items.iter().all(|item| group.items.binary_search(item).is_ok());
                group.value.is_none()
                    && sources.iter().filter(is_within).map(Vec::len).sum::<usize>() == group.items.len()
            };
            let sizes: Vec<usize> =
                groups.iter().filter(|group| !is_whole_inputs(group)).map(|group| group.items.len()).collect();
            (sizes.len() > 1 && sizes.iter().all(|&size| size == 1))
                || (groups.len() > 1 && groups.len() == self.len() as usize)
        };
        let (unique, categories): (Vec<_>, Vec<_>) = sorted.into_iter().partition(is_unique);
        self.corrections.extend(unique.first().map(|_| Correction::UniqueLabels));
        Ok(categories.into_iter().flatten().collect())
    }

    fn label_names(&self) -> Vec<String> {
        self.labels.columns.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Returns each label's groups in order of appearance, or `None` for a label with more than `most` values.
    fn sort(&mut self, labels: &[String], most: usize) -> Result<Vec<Option<Vec<Group>>>> {
        let mut sorted: Vec<_> = labels.iter().map(|_| Some((HashMap::new(), Vec::new()))).collect();
        for item in self.items()? {
            let item = item?;
            for (label, entry) in labels.iter().zip(&mut sorted) {
                let Some((places, groups)) = entry else { continue };
                let value = item.labels.get(label).map(label_text);
                let place = *places.entry(value.clone()).or_insert_with(|| {
                    groups.push(Group { label: label.clone(), value, items: Vec::new() });
                    groups.len() - 1
                });
                groups[place].items.push(item.index as usize);
                entry.take_if(|(_, groups)| groups.len() > most);
            }
        }
        Ok(sorted.into_iter().map(|entry| entry.map(|(_, groups)| groups)).collect())
    }
}
