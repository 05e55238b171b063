//! The places where one probe is called, and what it may do there.

use std::collections::HashMap;

use kengine_engine::{Access, Gradient, Loss, Site, Stage};

use crate::Hook;
use crate::call::Call;

/// A hook at one place in the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Passes,
    Scores {
        layer: usize,
    },
    Routing {
        layer: usize,
    },
    /// No expert means all of the layer's.
    Contribution {
        layer: usize,
        expert: Option<usize>,
    },
    Stage {
        stage: Stage,
        layer: Option<usize>,
    },
    Logits,
    Gradient {
        gradient: Gradient,
        layer: Option<usize>,
    },
}

impl From<Site> for Place {
    fn from(site: Site) -> Self {
        match site {
            Site::Stage { stage, layer } => Self::Stage { stage, layer },
            Site::Contribution { layer, expert } => Self::Contribution { layer, expert: Some(expert) },
            Site::Logits => Self::Logits,
            Site::Gradient { gradient, layer } => Self::Gradient { gradient, layer },
        }
    }
}

impl Place {
    pub fn hook(self) -> Hook {
        match self {
            Self::Passes => Hook::Pass,
            Self::Scores { .. } => Hook::Scores,
            Self::Routing { .. } => Hook::Routing,
            Self::Contribution { .. } => Hook::Contribution,
            Self::Stage { .. } | Self::Gradient { .. } => Hook::Stage,
            Self::Logits => Hook::Logits,
        }
    }

    /// The call that lends rows here, unless this place stands for many.
    pub fn call(self) -> Option<Call> {
        let stage = |stage: String, layer: Option<usize>| Call::Stage { stage, layer: layer.map(|layer| layer as u32) };
        Some(match self {
            Self::Scores { layer } => Call::Scores { layer: layer as u32 },
            Self::Routing { layer } => Call::Routing { layer: layer as u32 },
            Self::Contribution { layer, expert } => Call::Contribution { layer: layer as u32, expert: expert? as u32 },
            Self::Stage { stage: own, layer } => stage(own.name().into(), layer),
            Self::Gradient { gradient, layer } => stage(gradient.to_string(), layer),
            Self::Logits => Call::Logits,
            Self::Passes => return None,
        })
    }

    pub fn describe(self) -> String {
        let detail = match self {
            Self::Passes | Self::Logits => String::new(),
            Self::Contribution { layer, expert: Some(expert) } => format!(" of layer {layer}, expert {expert}"),
            Self::Scores { layer } | Self::Routing { layer } | Self::Contribution { layer, .. } => {
                format!(" of layer {layer}")
            }
            Self::Stage { stage, layer: Some(layer) } => format!(" at {} of layer {layer}", stage.name()),
            Self::Stage { stage, layer: None } => format!(" at {}", stage.name()),
            Self::Gradient { gradient, layer: Some(layer) } => format!(" at {gradient} of layer {layer}"),
            Self::Gradient { gradient, layer: None } => format!(" at {gradient}"),
        };
        format!("the {} hook{detail}", self.hook().name())
    }
}

#[derive(Default)]
pub(crate) struct Subscriptions {
    places: HashMap<Place, Access>,
    /// A bit for each hook, so that one with no subscriber costs a single branch.
    hooks: u8,
}

impl Subscriptions {
    pub fn add(&mut self, place: Place, access: Access) {
        self.hooks |= 1 << place.hook() as u8;
        self.places.entry(place).and_modify(|known| *known = access.max(*known)).or_insert(access);
    }

    pub fn access(&self, place: Place) -> Option<Access> {
        if self.hooks & (1 << place.hook() as u8) == 0 {
            return None;
        }
        let whole_layer = match place {
            Place::Contribution { layer, .. } => self.places.get(&Place::Contribution { layer, expert: None }),
            _ => None,
        };
        self.places.get(&place).max(whole_layer).copied()
    }

    pub fn losses(&self) -> impl Iterator<Item = Loss> {
        self.places
            .keys()
            .filter_map(|place| if let Place::Gradient { gradient, .. } = place { Some(gradient.loss) } else { None })
    }

    /// Whether the probe may write a value, and not only choose experts.
    pub fn writes_values(&self) -> bool {
        let is_routing = |place: &Place| matches!(place, Place::Scores { .. } | Place::Routing { .. });
        self.places.iter().any(|(place, &access)| access == Access::Write && !is_routing(place))
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }
}
