//! The functions that a probe exports. What each is lent waits in the probe's state.

pub enum Call {
    Configure,
    BeginPass,
    EndPass,
    Scores { layer: u32 },
    Routing { layer: u32 },
    Contribution { layer: u32, expert: u32 },
    Stage { stage: String, layer: Option<u32> },
    Logits,
    Finish,
}
