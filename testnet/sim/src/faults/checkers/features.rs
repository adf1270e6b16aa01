//! A job gets all that it asks for: its host has every feature that it needs, its task arrives with its extras, and its
//! trees are fetched before it starts. It gets the outbound network only where it has asked and the host allows that.

use std::collections::BTreeSet;

use intertie_core::Output;
use intertie_protocol::{Extra, Feature, Hash, Name, Time};

use super::{Checker, Finding, Seen, require};
use crate::faults::needs::{EXTRAS, INPUT_TREE, OUTBOUND, trees_of};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Features {
    /// Each site with each feature that it has ever had. A home may not yet have heard that one is gone.
    ever: BTreeSet<(usize, Feature)>,
    /// The same for each pool's modules, and for the sites that have allowed the outbound network.
    modules: BTreeSet<(usize, Name, String)>,
    with_outbound: BTreeSet<usize>,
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
        Extra::Modules(_) => &[Feature::Modules],
        Extra::Places(_) => &[Feature::Places],
        Extra::Terminal => &[Feature::Terminal],
    }
}

impl Checker for Features {
    fn see(&mut self, _: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Started(policy, _) | Fact::Reloaded(policy) => {
                self.ever.extend(policy.features.iter().map(|feature| (site, *feature)));
                for list in &policy.modules {
                    self.modules
                        .extend(list.names.iter().map(|name| (site, list.pool.clone(), name.clone())));
                }
                self.with_outbound
                    .extend(policy.rules.iter().any(|rule| rule.allows_outbound).then_some(site));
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
                let is_marked = |mark| task.env.iter().any(|(name, _)| name == mark);
                let has_inputs = !is_marked(INPUT_TREE) || is_here && proposal.input_tree.is_some();
                require(trees_of(task).all(has) && has_inputs, || {
                    format!("job {job} is launched without its trees")
                })?;
                let is_allowed = !proposal.has_outbound || self.with_outbound.contains(&site);
                require(is_allowed, || format!("job {job} has the outbound network, which no rule allows"))?;
                // A contract that is known only from a partner's ledger has no task, and is launched only to learn its end.
                let is_taskless = launch.is_doubted && task.env.is_empty();
                require(is_taskless || proposal.has_outbound == is_marked(OUTBOUND), || {
                    format!("job {job} has the outbound network without asking, or lacks it")
                })?;
                let is_shared =
                    |name: &String| self.modules.contains(&(site, proposal.pool.clone(), name.clone()));
                require(Extra::modules(&task.extras).unwrap_or_default().iter().all(is_shared), || {
                    format!("job {job} is launched in a pool that lacks its modules")
                })?;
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
