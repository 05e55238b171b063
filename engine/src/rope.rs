//! RoPE angles, computed once per batch on the host for every backend.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde_json::Map;

use crate::formats::Config;
use crate::inventory::Weight;
use crate::{Matrix, Row};

const ROWS_PER_TASK: usize = 32;

/// The keys of multimodal RoPE change nothing for text, whose three coordinates are all its position.
const COMMON_KEYS: [&str; 6] =
    ["rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"];
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pairing {
    Halves,
    Neighbours,
}

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub pairing: Pairing,
    /// YaRN's factor on the attention scores of MLA, in which most of a head's values are not rotated.
    pub latent_gain: f64,
    frequencies: Vec<f32>,
    /// This tensor divides the frequencies when the checkpoint is opened.
    pub divisors: Option<Weight>,
    /// The factor on the cosines and sines.
    magnitude: f32,
    /// The context length that YaRN reaches, which `max_position_embeddings` may understate. It is 0 without YaRN.
    pub stretched_context: usize,
}

/// Returns the config's RoPE section and its key. Published checkpoints use `rope_scaling`, which takes precedence,
/// while transformers now saves `rope_parameters`.
fn section(config: &Config) -> Result<(&'static str, Config)> {
    Ok(match config.section("rope_scaling")? {
        Some(section) => ("rope_scaling", section),
        None => ("rope_parameters", config.section("rope_parameters")?.unwrap_or_default()),
    })
}

impl Rope {
    /// Reads the RoPE settings of a family that rotates all of each head.
    pub fn whole(config: &Config, head_size: usize, default_theta: f32) -> Result<Self> {
        let (key, section) = section(config)?;
        config.allow_only_number("partial_rotary_factor", 1.0)?;
        section.allow_only_number("partial_rotary_factor", 1.0).context(key)?;
        Self::partial(config, head_size, default_theta, 1.0)
    }

    /// Reads the RoPE settings of a family that may rotate only a share of each head.
    pub fn partial(config: &Config, head_size: usize, default_theta: f32, default_share: f64) -> Result<Self> {
        let (key, section) = section(config)?;
        let theta = section.number_or("rope_theta", config.number_or("rope_theta", default_theta)?).context(key)?;
        ensure!(theta > 1.0, "rope_theta is {theta}, but must be above 1");
        let share =
            section.optional("partial_rotary_factor").context(key)?.or(config.optional("partial_rotary_factor")?);
        let size = (head_size as f64 * share.unwrap_or(default_share)) as usize;
        ensure!(
            (1..=head_size).contains(&size) && size.is_multiple_of(2),
            "RoPE would turn {size} of a head's {head_size} values, but needs an even number of them"
        );
        // Each step rounds to f32 where transformers does.
        let period = |pair: usize| libm::pow(theta.into(), ((2 * pair) as f32 / size as f32).into()) as f32;
        let scaling =
            Scaling { config, section: &section, theta: theta.into(), periods: (0..size / 2).map(period).collect() };
        scaling.rope().context(key)
    }

    /// Reads proportional RoPE, whose pairs and angles are those of a whole head, but whose slowest pairs stand still.
    pub fn proportional(section: &Config, head_size: usize) -> Result<Self> {
        let share: f64 = section.optional("partial_rotary_factor")?.unwrap_or(1.0);
        ensure!((0.0..=1.0).contains(&share), "partial_rotary_factor is {share}, but must be from 0 to 1");
        let linear =
            section.clone().with("rope_type", "linear").with("partial_rotary_factor", 1).with_default("factor", 1);
        let config = Config::default().with("rope_parameters", Map::from(linear));
        let mut rope = Self::whole(&config, head_size, section.required("rope_theta")?)?;
        rope.frequencies[(share * head_size as f64 / 2.0) as usize..].fill(0.0);
        Ok(rope)
    }

    /// The number of pairs in a head that have an angle.
    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    pub fn divide_frequencies(&mut self, divisors: &[f32]) {
        self.frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
    }

    /// Returns, for each row, the cosines of its angles and then their sines.
    pub fn rotations(&self, rows: &[Row]) -> Matrix {
        let pairs = self.pairs();
        let mut rotations = Matrix::zeros(rows.len(), 2 * pairs);
        let by_row = rotations.values_mut().par_chunks_mut((2 * pairs).max(1)).zip(rows);
        by_row.with_min_len(ROWS_PER_TASK).for_each(|(rotation, row)| {
            for (pair, frequency) in self.frequencies.iter().enumerate() {
                // libm gives the same bits on every platform, which the system's library does not.
                let (sine, cosine) = libm::sincos((row.position as f32 * frequency).into());
                rotation[pair] = cosine as f32 * self.magnitude;
                rotation[pairs + pair] = sine as f32 * self.magnitude;
            }
        });
        rotations
    }
}

struct Scaling<'a> {
    config: &'a Config,
    section: &'a Config,
    theta: f64,
    /// Each pair's inverse frequency before any scaling, in positions per radian.
    periods: Vec<f32>,
}

impl Scaling<'_> {
    fn rope(&self) -> Result<Rope> {
        let kind: Option<String> = self.section.optional("rope_type")?.or(self.section.optional("type")?);
        match kind.as_deref().unwrap_or("default") {
            "default" => self.allow(&[]).map(|()| self.each(|_, period| 1.0 / period)),
            "linear" => {
                self.allow(&["factor"])?;
                let factor = self.positive("factor", None)? as f32;
                Ok(self.each(|_, period| 1.0 / period / factor))
            }
            "llama3" => self.llama3(),
            "yarn" => self.yarn(),
            other => bail!("the type is \"{other}\", but kengine implements only default, linear, llama3 and yarn"),
        }
    }

    fn allow(&self, keys: &[&str]) -> Result<()> {
        self.section.allow_only_keys(&[&COMMON_KEYS, keys].concat())
    }

    fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number: f64 = self.section.optional(key)?.or(default).with_context(|| format!("{key} is missing"))?;
        ensure!((1e-9..1e9).contains(&number), "{key} is {number}, but must be positive and of a usual size");
        Ok(number)
    }

    fn original_context(&self) -> Result<f64> {
        let own = self.config.optional_size(ORIGINAL_CONTEXT)?.or(self.section.optional_size(ORIGINAL_CONTEXT)?);
        Ok(own.map_or_else(|| self.config.size("max_position_embeddings"), Ok)? as f64)
    }

    fn each(&self, frequency: impl Fn(usize, f32) -> f32) -> Rope {
        let frequencies = self.periods.iter().enumerate().map(|(pair, &period)| frequency(pair, period)).collect();
        Rope {
            pairing: Pairing::Halves,
            latent_gain: 1.0,
            frequencies,
            divisors: None,
            magnitude: 1.0,
            stretched_context: 0,
        }
    }

    /// Llama 3 scaling divides low frequencies by the factor, keeps high ones, and blends those in between.
    fn llama3(&self) -> Result<Rope> {
        self.allow(&["factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT])?;
        let (factor, context) = (self.positive("factor", None)? as f32, self.original_context()? as f32);
        let (low, high) =
            (self.positive("low_freq_factor", None)? as f32, self.positive("high_freq_factor", None)? as f32);
        ensure!(low < high, "low_freq_factor must be below high_freq_factor");
        Ok(self.each(|_, period| {
            let frequency = 1.0 / period;
            let kept = ((context / (TAU as f32 / frequency) - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        }))
    }

    /// YaRN scaling is like Llama 3's, but blends by the pair's index and also scales up the queries and keys.
    fn yarn(&self) -> Result<Rope> {
        let keys = [
            "factor",
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
            ORIGINAL_CONTEXT,
        ];
        self.allow(&keys)?;
        let (context, size) = (self.original_context()?, 2.0 * self.periods.len() as f64);
        let stated = self.config.optional_size("max_position_embeddings")?;
        let factor = self.positive("factor", stated.map(|stated| stated as f64 / context))?;
        let growth = |rate: f64| if factor <= 1.0 { 1.0 } else { 0.1 * rate * libm::log(factor) + 1.0 };
        // transformers takes a 0 for an absent key.
        let given = |key: &str| anyhow::Ok(self.section.optional::<f64>(key)?.filter(|&number| number != 0.0));
        let magnitude =
            given("mscale")?.zip(given("mscale_all_dim")?).map_or(growth(1.0), |(own, all)| growth(own) / growth(all));

        let pair_that_turns = |times: f64| size * libm::log(context / (times * TAU)) / (2.0 * libm::log(self.theta));
        let (mut low, mut high) =
            (pair_that_turns(given("beta_fast")?.unwrap_or(32.0)), pair_that_turns(given("beta_slow")?.unwrap_or(1.0)));
        ensure!(low.is_finite() && high.is_finite(), "beta_fast and beta_slow must be positive");
        if self.section.flag_or("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(size - 1.0));
        let span = if low == high { 0.001 } else { (high - low) as f32 };
        let rope = self.each(|pair, period| {
            let kept = 1.0 - ((pair as f32 - low as f32) / span).clamp(0.0, 1.0);
            1.0 / (factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
        });
        Ok(Rope {
            magnitude: self.positive("attention_factor", Some(magnitude))? as f32,
            stretched_context: (context * factor).min(f64::from(1 << 24)) as usize,
            latent_gain: given("mscale_all_dim")?.map_or(1.0, |rate| growth(rate) * growth(rate)),
            ..rope
        })
    }
}
