//! Attention over a cache.

use super::{check, dot, random_matrix};
use crate::architecture::Heads;
use crate::backend::CacheSlot;
use crate::cpu::attention::Attention;
use crate::cpu::cache::LayerCache;

#[test]
fn attention_at_the_edges_of_blocks() {
    for (queries, key_values, size, values_in_keys) in [
        (1, 1, 2, false),
        (6, 2, 18, false),
        (4, 2, 64, false),
        (30, 1, 16, false),
        (5, 1, 37, true),
        (34, 2, 16, true),
    ] {
        let heads = Heads { queries, key_values, size, value_size: size, values_in_keys, scale: 0.7 };
        let plain = [1, 2, 13, 63, 64, 65, 129].map(|length| (length, None));
        for (length, window) in plain.into_iter().chain([1, 5, 64, 65, 70].map(|window| (200, Some(window)))) {
            let queries = random_matrix(1, length, queries * size);
            let [keys, values] =
                [2, 3 - usize::from(values_in_keys)].map(|seed| random_matrix(seed, length, key_values * size));
            let mut expected = Vec::new();
            for (position, head) in
                (0..length).flat_map(|position| (0..heads.queries).map(move |head| (position, head)))
            {
                let (query, start) =
                    (&queries.row(position)[head * size..][..size], head / (heads.queries / key_values) * size);
                let is_seen = |at: usize| window.is_none_or(|window| position - at < window);
                let share = |at| if is_seen(at) { (dot(query, &keys.row(at)[start..]) * 0.7).exp() } else { 0.0 };
                let shares: Vec<f64> = (0..=position).map(share).collect();
                let mixed =
                    |element| (0..=position).map(|at| shares[at] * f64::from(values.row(at)[element])).sum::<f64>();
                expected.extend((start..start + size).map(|element| mixed(element) / shares.iter().sum::<f64>()));
            }

            let mut cache = LayerCache::default();
            let entries: Vec<_> =
                (0..length).map(|position| (position, [keys.row(position), values.row(position)])).collect();
            entries.chunks(100).for_each(|entries| cache.store(heads, entries));
            let rows: Vec<_> = (0..length).map(|position| CacheSlot { cache: 0, position, stored: true }).collect();
            let caches = &[&mut cache];
            check(&format!("{heads:?}, {length} positions"), &expected, 5e-6, |kernel| {
                Attention {
                    kernel,
                    queries: &queries,
                    keys: &keys,
                    values: &values,
                    heads,
                    rows: &rows,
                    window,
                    sinks: &[],
                    picks: None,
                    caches,
                }
                .run()
                .values()
                .to_vec()
            });
        }
    }
}

#[test]
fn attention_to_picks_at_the_edges_of_blocks() {
    let (length, size, group) = (300, 19, 3);
    let cases = [1, 63, 64, 65, 129].into_iter().flat_map(|count| [(count, 0), (count, 1)]);
    for (count, back) in cases {
        let heads =
            Heads { queries: 2 * group, key_values: 2, size, value_size: size, values_in_keys: true, scale: 0.7 };
        let [keys, values] = [2, 2].map(|seed| random_matrix(seed, length, 2 * size));
        let (queries, last) = (random_matrix(1, 1, 2 * group * size), length - 1);
        let picks = Vec::from_iter((0..count).rev().map(|step| last - back - 2 * step));
        let mut expected = Vec::new();
        for (head, query) in queries.values().chunks(size).enumerate() {
            let start = head / group * size;
            let share = |at: usize| (dot(query, &keys.row(at)[start..]) * 0.7).exp();
            let total: f64 = picks.iter().map(|&at| share(at)).sum();
            let mixed =
                |element: usize| picks.iter().map(|&at| share(at) * f64::from(values.row(at)[element])).sum::<f64>();
            expected.extend((start..start + size).map(|element| mixed(element) / total));
        }
        let mut cache = LayerCache::default();
        cache.store(heads, &Vec::from_iter((0..length).map(|at| (at, [keys.row(at), values.row(at)]))));
        let (queries, keys, values) = (&queries, &keys.select_rows(&[last]), &values.select_rows(&[last]));
        let (rows, caches) = (&[CacheSlot { cache: 0, position: last, stored: true }], &[&mut cache]);
        let picks = &[Some(picks.iter().map(|&at| at as u32).collect())];
        check(&format!("{count} picks, {heads:?}"), &expected, 5e-6, |kernel| {
            Attention {
                kernel,
                queries,
                keys,
                values,
                heads,
                rows,
                window: None,
                sinks: &[],
                picks: Some(picks),
                caches,
            }
            .run()
            .values()
            .to_vec()
        });
    }
}
