//! How an alteration changes a model's predictions.

/// The change from the untouched model's prediction to the altered model's, at one token or summed over many.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Change {
    pub delta_nll: f64,
    /// The divergence KL(untouched ‖ altered), in nats.
    pub kl: f64,
    /// The number of positions at which the argmax changed.
    pub flips: u64,
}

impl std::ops::AddAssign for Change {
    fn add_assign(&mut self, other: Self) {
        self.delta_nll += other.delta_nll;
        self.kl += other.kl;
        self.flips += other.flips;
    }
}
