//! Activation patching: keeps the values of a donor's pass, and writes them into later passes.
//!
//! An expert's term is zero on a side that did not choose it. If only the donor chose it, the row has no term to
//! replace, so the donor's is added to the row's first term. The layer's sum is the same either way.

use std::collections::{BTreeMap, BTreeSet};

use kengine_probe::ColumnKind::Uint32;
use kengine_probe::OptionKind::{Integer, Integers, Text, Texts};
use kengine_probe::{
    Access, Hook, Manifest, OptionSpec, Pass, Probe, Result, Routing, Setup, Table, Tensor, export_probe,
};

/// The site that stands for the experts' weighted terms. Every other site is a stage.
const EXPERTS: &str = "experts";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    site: String,
    layer: Option<u32>,
    expert: Option<u32>,
}

/// A pass that takes the donor's values at one place.
struct Receiver {
    place: Place,
    /// The donor's position for each of the pass's own.
    sources: BTreeMap<u32, u32>,
    /// The positions that did not choose the expert, and have not got the donor's term yet.
    lacking: BTreeSet<u32>,
    changed_rows: u32,
}

struct Patch {
    /// The open donor's pass, and the positions to keep of it.
    donor: Option<(u32, BTreeSet<u32>)>,
    /// The last donor's rows, by place and position.
    kept: BTreeMap<Place, BTreeMap<u32, Vec<f32>>>,
    receivers: BTreeMap<u32, Receiver>,
    changes: Table,
}

impl Probe for Patch {
    fn describe() -> Manifest {
        let per_pass = |name, kind, help| OptionSpec::new(name, kind, help).per_pass();
        Manifest::new(
            "patch",
            env!("CARGO_PKG_VERSION"),
            "Writes a donor's values into later passes, for `kengine patch`",
        )
        .reads(Hook::Pass)
        .reads(Hook::Routing)
        .writes(Hook::Contribution)
        .writes(Hook::Stage)
        .option(OptionSpec::new("sites", Texts, "The stages that may be patched, and `experts`").required())
        .option(OptionSpec::new("layers", Integers, "The layers of those stages; all if left out"))
        .option(OptionSpec::new("expert-layers", Integers, "The layers of those experts; all if left out"))
        .option(per_pass("keep", Integers, "Makes the pass the donor, and keeps these positions of it"))
        .option(per_pass("site", Text, "Patches the pass at this site"))
        .option(per_pass("layer", Integer, "The site's layer"))
        .option(per_pass("expert", Integer, "The expert whose term is patched"))
        .option(per_pass("positions", Integers, "The positions to patch"))
        .option(per_pass("donor-positions", Integers, "The donor's position for each of those"))
    }

    fn configure(setup: &Setup) -> Result<Self> {
        let layers: Option<Vec<u32>> = setup.option("layers")?;
        let expert_layers: Option<Vec<u32>> = setup.option("expert-layers")?;
        setup.subscribe_passes()?;
        for site in setup.option::<Vec<String>>("sites")? {
            if site == EXPERTS {
                setup.subscribe_routing(expert_layers.as_deref(), Access::Read)?;
                setup.subscribe_contribution(expert_layers.as_deref(), None, Access::Write)?;
            } else {
                setup.subscribe_stage(&site, layers.as_deref(), Access::Write)?;
            }
        }
        let changes = Table::open("changes", &[("pass", Uint32), ("changed_rows", Uint32)])?;
        Ok(Self { donor: None, kept: BTreeMap::new(), receivers: BTreeMap::new(), changes })
    }

    fn begin_pass(&mut self, pass: &Pass) -> Result {
        if let Some(positions) = pass.option::<Option<Vec<u32>>>("keep")? {
            self.kept.clear();
            self.donor = Some((pass.index(), positions.into_iter().collect()));
        }
        let Some(site) = pass.option::<Option<String>>("site")? else { return Ok(()) };
        let (own, theirs): (Vec<u32>, Vec<u32>) = (pass.option("positions")?, pass.option("donor-positions")?);
        if own.len() != theirs.len() {
            return Err("positions and donor-positions differ in length".into());
        }
        if self.kept.is_empty() || self.donor.is_some() {
            return Err("a donor's pass must have ended before another is patched".into());
        }
        let place = Place { site, layer: pass.option("layer")?, expert: pass.option("expert")? };
        let sources = own.into_iter().zip(theirs).collect();
        self.receivers.insert(pass.index(), Receiver { place, sources, lacking: BTreeSet::new(), changed_rows: 0 });
        Ok(())
    }

    fn end_pass(&mut self, pass: &Pass) -> Result {
        self.donor.take_if(|(index, _)| *index == pass.index());
        let Some(receiver) = self.receivers.remove(&pass.index()) else { return Ok(()) };
        self.changes.push(&[pass.index().into(), receiver.changed_rows.into()])
    }

    fn routing(&mut self, layer: u32, routing: &Routing) -> Result {
        if !self.is_patched(EXPERTS, Some(layer)) {
            return Ok(());
        }
        for (row, chosen) in routing.rows().iter().zip(routing.experts().chunks(routing.top_k() as usize)) {
            if let Some(Receiver { place, lacking, .. }) = self.receivers.get_mut(&row.pass)
                && place.layer == Some(layer)
                && !chosen.contains(&place.expert)
            {
                lacking.insert(row.position);
            }
        }
        Ok(())
    }

    fn contribution(&mut self, layer: u32, expert: u32, values: &Tensor) -> Result {
        self.visit(&Place { site: EXPERTS.into(), layer: Some(layer), expert: Some(expert) }, values)
    }

    fn stage(&mut self, stage: &str, layer: Option<u32>, values: &Tensor) -> Result {
        self.visit(&Place { site: stage.into(), layer, expert: None }, values)
    }
}

impl Patch {
    fn is_patched(&self, site: &str, layer: Option<u32>) -> bool {
        self.receivers.values().any(|Receiver { place, .. }| place.layer == layer && place.site == site)
    }

    fn visit(&mut self, here: &Place, values: &Tensor) -> Result {
        if self.donor.is_none() && !self.is_patched(&here.site, here.layer) {
            return Ok(());
        }
        for (index, row) in (0..).zip(values.rows()) {
            if self.donor.as_ref().is_some_and(|(pass, wanted)| *pass == row.pass && wanted.contains(&row.position)) {
                self.kept.entry(here.clone()).or_default().insert(row.position, values.read(index, 1));
            }
            let is_here = |own: &&mut Receiver| own.place.layer == here.layer && own.place.site == here.site;
            let Some(receiver) = self.receivers.get_mut(&row.pass).filter(is_here) else { continue };
            let Some(source) = receiver.sources.get(&row.position) else { continue };
            let (ours, theirs) =
                (values.read(index, 1), self.kept.get(&receiver.place).and_then(|rows| rows.get(source)));
            let patched = match theirs {
                Some(theirs) if receiver.place == *here => theirs.clone(),
                Some(theirs) if receiver.lacking.remove(&row.position) => {
                    ours.iter().zip(theirs).map(|(own, other)| own + other).collect()
                }
                None if here.expert.is_none() => return Err(format!("position {source} of the donor was not kept")),
                None if receiver.place == *here => vec![0.0; ours.len()],
                _ => continue,
            };
            receiver.changed_rows += u32::from(patched != ours);
            values.write(index, &patched);
        }
        Ok(())
    }
}

export_probe!(Patch);
