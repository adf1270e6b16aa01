//! Finds the partition or the QOS in which Slurm itself preempts a guest of an opportunistic pool.

use intertie_core::Billing;
use intertie_protocol::Span;

use super::Slurm;
use super::cluster::Partition;
use super::view::View;
use crate::system::Placement;

/// Whether a job that is preempted in this way is ended. One that is only suspended would keep its memory.
fn ends_jobs(mode: &str) -> bool {
    mode.split(',').any(|word| ["cancel", "requeue"].contains(&word.to_ascii_lowercase().as_str()))
}

/// The partition of the lowest tier that has all the pool's nodes, and whose jobs give way to those of the pool's partition.
fn lower_partition(view: &View, placement: &Placement, time: Span) -> Option<String> {
    let pool = &placement.booking.pool;
    let own = view.partition(pool.partition.as_deref())?;
    let suits = |one: &&Partition| {
        let hosts: std::collections::BTreeSet<_> = one.hosts.iter().collect();
        one.is_up
            && !one.is_restricted
            && one.tier < own.tier
            && ends_jobs(&one.preempt_mode)
            && one.longest.is_none_or(|longest| time <= longest)
            && one.node_counts.contains(&placement.booking.shape.nodes.into())
            && pool.hosts.iter().all(|host| hosts.contains(host))
    };
    view.partitions.iter().filter(suits).min_by_key(|one| one.tier).map(|one| one.name.clone())
}

/// The QOS that most others may preempt. `table` has a line `Name|Preempt|PreemptMode` for each.
fn weakest_qos(table: &str, clusters_mode: &str) -> Option<String> {
    let rows: Vec<[&str; 3]> =
        table.lines().filter_map(|line| line.split('|').collect::<Vec<_>>().try_into().ok()).collect();
    let stronger =
        |name| rows.iter().filter(|[_, weaker, _]| weaker.split(',').any(|one| one == name)).count();
    let is_ended = |mode: &str| ends_jobs(if mode == "cluster" { clusters_mode } else { mode });
    let weak = rows.iter().filter(|[name, _, mode]| is_ended(mode) && stronger(*name) > 0);
    weak.max_by_key(|[name, ..]| stronger(*name)).map(|[name, ..]| name.to_string())
}

impl Slurm {
    /// The placement under which Slurm would preempt a job of this length, if there is one. A partition or a QOS that the
    /// site's rule names is never replaced.
    pub(super) fn preemptible(&self, view: &View, placement: &Placement, time: Span) -> Option<Placement> {
        let billing = placement.billing.clone();
        let billing = match view.settings.get("PreemptType") {
            "preempt/partition_prio" if billing.partition.is_none() => {
                Billing { partition: Some(lower_partition(view, placement, time)?), ..billing }
            }
            "preempt/qos" if billing.qos.is_none() => {
                let ask = [
                    "sacctmgr",
                    "--noheader",
                    "--parsable2",
                    "show",
                    "qos",
                    "format=Name,Preempt,PreemptMode",
                ];
                let qos = weakest_qos(&self.run(&ask).ok()?, view.settings.get("PreemptMode"))?;
                Billing { qos: Some(qos), ..billing }
            }
            _ => return None,
        };
        Some(Placement { billing, ..placement.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::weakest_qos;

    #[test]
    fn the_qos_that_most_others_end_is_chosen() {
        let table = "normal|spare,nap|cluster\nhigh|normal,spare,nap|cluster\nspare||cancel\nnap||suspend\n";
        assert_eq!(weakest_qos(table, "REQUEUE").as_deref(), Some("spare"));
        assert_eq!(weakest_qos("normal||cluster\nhigh|normal|cluster\n", "GANG,SUSPEND"), None);
    }
}
