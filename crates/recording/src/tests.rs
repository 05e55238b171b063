use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use crate::held::At;
use crate::*;

const LOG: &str = "[KENGINE] item=1 position=3 rows=2 prompt_length=4
[STAGE][TT] L0 dhn sum=-0.250000 sq=5.312500e+00 hash=edda1815 max=2.000000 first=[1.000000 -2.000000 0.500000 0.250000]
[STAGE][TT] L0 route tok=1 logit_sum=1.000000 ids=[2,0] w=[0.817574,0.622459]
[STAGE][TT] L0 route_scores tok=1 top8=[1.600000,0.500000,0.450000,-1.250000]
TFstep -1 (decode position 0) tok 9: max_abs=0.75
";
const TRACE: &str = "0 0 1 6:1.3125 1:1.1875\n0 1 1\n1 0 2 3:0.5\n1 1 2 4:0.5 0:0.5\n2 0 1 5:1\n";
const GOLDENS: &str =
    r#"{"prompts":[{"input_ids":[5,9],"generated_ids":[7],"final_logits":{"topk_ids":[3],"topk_logits":[9.5]}}]}"#;
const ARRAY: &[u8] =
    b"\x93NUMPY\x01\x00\x3e\x00{'descr': '|i1', 'fortran_order': False, 'shape': (2, 1, 2)}\x20\n\x01\x00\x00\x02";

/// Every row of every tensor, and how many there are.
fn read_all(path: &Path) -> Result<usize> {
    let (run, mut rows) = (Run::open(path, Hints::default())?, 0);
    for (&item, walk) in &run.walks {
        let trace = run.trace(item)?;
        rows += walk.final_logits.len();
        for name in trace.entries.keys().filter(|name| !name.ends_with("positions")) {
            let series = trace.series(name)?.unwrap();
            assert_eq!(series.read(0..series.positions.len())?.len(), series.positions.len() * series.width);
            rows += series.positions.len();
        }
    }
    Ok(rows)
}

#[test]
fn a_damaged_file_is_read_or_refused_without_a_panic() {
    let folder = tempfile::tempdir().unwrap();
    let (plain, stages) = (folder.path().join("file"), folder.path().join("stage-dump/pass-0.safetensors"));
    std::fs::create_dir(stages.parent().unwrap()).unwrap();
    let record = r#"{"format_version": 1, "job": "record", "finished": true, "precision": "f16"}"#;
    std::fs::write(folder.path().join("run.json"), record).unwrap();
    std::fs::write(folder.path().join("generations.jsonl"), r#"{"input_ids": [1, 2], "generated_ids": [3]}"#).unwrap();
    let header = r#"{"embed":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},"positions":{"dtype":"U8","shape":[2],"data_offsets":[8,10]}}"#;
    let tensors = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[9; 8], &[0, 1]].concat();

    let mut random = ChaCha8Rng::seed_from_u64(9);
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    let pieces: [&[u8]; 10] =
        [b"", b"0", b"9", b"-", b" ", b"\n", b",", b"\xff", b"4294967295", b"99999999999999999999"];
    for (clean, rows) in
        [(LOG.as_bytes(), 3), (TRACE.as_bytes(), 10), (GOLDENS.as_bytes(), 1), (ARRAY, 2), (&tensors, 2)]
    {
        let (file, opened) = if clean == tensors { (&stages, folder.path()) } else { (&plain, plain.as_path()) };
        std::fs::write(file, clean).unwrap();
        assert_eq!(read_all(opened).unwrap(), rows);
        let mut refused = 0;
        for _ in 0..1500 {
            let mut bytes = clean.to_vec();
            for _ in 0..=below(2) {
                let at = below(bytes.len());
                bytes.splice(at..=at, pieces[below(pieces.len())].iter().copied());
            }
            std::fs::write(file, bytes).unwrap();
            refused += usize::from(read_all(opened).is_err());
        }
        assert!((100..1500).contains(&refused), "{refused}");
    }
}

#[test]
fn every_spelling_of_positions_places_the_forwards_that_it_was_made_from() {
    let mut random = ChaCha8Rng::seed_from_u64(10);
    let mut below = |limit: u32| random.next_u32() % limit;
    for _ in 0..500 {
        let (mut parts, mut forwards) = (Vec::new(), Vec::new());
        for _ in 0..=below(5) {
            let (item, first, count) = (below(3) as usize, below(50), 1 + below(3));
            let at = |position: u32| At { item, position };
            match below(3) {
                0 => {
                    parts.push(format!("skip*{count}"));
                    forwards.extend((0..count).map(|_| (Some(2), None)));
                }
                1 => {
                    parts.push(format!("{item}:{first}+{count}"));
                    forwards.push((None, Some((at(first), count))));
                }
                _ => {
                    parts.push(format!("{item}:{first}-{}", first + 2 * count - 1));
                    forwards.extend((0..count).map(|index| (Some(2), Some((at(first + 2 * index), 2)))));
                }
            }
        }
        let mut placer = parts.join(", ").parse::<Positions>().unwrap().placer();
        forwards
            .into_iter()
            .for_each(|(rows, expected)| assert_eq!(placer.place(rows).unwrap(), expected, "{parts:?}"));
        assert!(placer.place(None).is_err());
    }
    for text in ["", "3-1", "0-,4", "skip*0", "1+0", "a:1", "-1", "99999999"] {
        assert!(text.parse::<Positions>().is_err(), "{text}");
    }
}
