//! Makes some of a seed's pools opportunistic, and gives them guests.

use intertie_policy::opportunistic;

use super::dice::Dice;
use super::script::{Act, Script};
use crate::world::Program;

impl Script {
    pub(super) fn draw_opportunism(&mut self, dice: &mut Dice) {
        let later = self.acts.iter_mut().filter_map(|(_, act)| match act {
            Act::Start(_, Some(policy)) | Act::Reload(_, policy) => Some(policy),
            _ => None,
        });
        for policy in self.plans.iter_mut().map(|plan| &mut plan.policy).chain(later) {
            for pool in &mut policy.pools {
                pool.attributes.extend(dice.chance(0.7).then(|| opportunistic(dice.span(1..=60))));
            }
        }
        // A repeated submission must ask for the same again, so this goes by the job.
        for (_, act) in &mut self.acts {
            if let Act::Submit(_, job) = act
                && job.request.coallocation.is_none()
            {
                job.request.rerun |= !Program::of(&job.task).index.is_multiple_of(4);
            }
        }
    }
}
