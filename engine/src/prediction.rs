//! What a row of logits says about the token that really comes next.

#[derive(Clone, Copy, Debug)]
pub struct Prediction {
    pub gold: u32,
    pub nll: f64,
    /// The largest logit other than the gold token's.
    pub rival: f32,
    /// The lead of the gold token's logit over `rival`.
    pub margin: f32,
    pub argmax: u32,
    pub log_total: f64,
}

impl Prediction {
    /// `logit` is the gold token's.
    pub(crate) fn from_figures(gold: u32, [logit, rival]: [f32; 2], argmax: u32, log_total: f64) -> Self {
        Self { gold, nll: log_total - f64::from(logit), rival, margin: logit - rival, argmax, log_total }
    }

    pub fn is_correct(&self) -> bool {
        self.argmax == self.gold
    }
}
