//! A job gets all that it asks for: its host has every feature that it needs, its task arrives with its extras, and its
//! trees are fetched before it starts.

use std::collections::BTreeSet;

use intertie_core::Output;
use intertie_protocol::{Extra, Feature, Hash, Time};

use super::{Checker, Finding, Seen, require};
use crate::faults::needs::{EXTRAS, trees_of};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Features {
    /// Each site with each feature that it has ever had. A home may not yet have heard that one is gone.
    ever: BTreeSet<(usize, Feature)>,
    /// The contracts whose files their host has set out to fetch.
    staged: BTreeSet<Hash>,
}

fn needs(extra: &Extra) -> &[Feature] {
    match extra {
        Extra::Folder(folder) if folder.is_named => &[Feature::Folder, Feature::SamePath],
        Extra::Folder(_) => &[Feature::Folder],
        Extra::Links => &[Feature::Links],
        Extra::Patterns => &[Feature::Patterns],
        Extra::Stdin => &[Feature::Stdin],
        Extra::Signal(_) => &[Feature::Signal],
        Extra::Variable(..) => &[Feature::RawVariables],
        Extra::Bundle(_) => &[Feature::Bundles],
        Extra::Image(_) => &[Feature::Images, Feature::Trees, Feature::SamePath],
        Extra::With(_) => &[Feature::Trees, Feature::SamePath],
    }
}

impl Checker for Features {
    fn see(&mut self, _: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Started(policy, _) | Fact::Reloaded(policy) => {
                self.ever.extend(policy.features.iter().map(|feature| (site, *feature)));
            }
            Fact::Spoke(Output::Stage(proposal)) => drop(self.staged.insert(proposal.id())),
            Fact::Spoke(Output::Launch(launch)) => {
                let (job, task) = (launch.proposal.job.short(), &launch.task);
                let sent = task.env.iter().find(|(name, _)| name == EXTRAS).map_or("[]", |(_, value)| value);
                let asked: Vec<_> =
                    task.extras.iter().filter(|extra| !matches!(extra, Extra::Bundle(_))).collect();
                require(sent == format!("{asked:?}"), || {
                    format!("job {job} is launched with the extras {:?}, and had {sent}", task.extras)
                })?;
                let proposal = &launch.proposal;
                let is_here =
                    proposal.agreement.is_none() || launch.is_doubted || self.staged.contains(&proposal.id());
                let has = |tree| is_here && proposal.trees.iter().any(|named| named.hash == tree);
                require(trees_of(task).all(has), || format!("job {job} is launched without its trees"))?;
                for feature in task.extras.iter().flat_map(needs) {
                    require(self.ever.contains(&(site, *feature)), || {
                        format!("job {job} is launched without the feature `{}`", feature.name())
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
