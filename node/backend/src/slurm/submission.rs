//! The flags with which a job goes to `sbatch`, and asking `sbatch` whether it would take them.

use std::collections::BTreeSet;

use anyhow::Result;
use intertie_host::clock::now;
use intertie_protocol::{Ranks, Refusal, RuleName, Shape, Span};
use intertie_runner::wrapper::IN_BATCH;
use intertie_slurm_syntax::hostlist;

use super::cluster::Node;
use super::text::time;
use super::view::View;
use super::{Slurm, words};
use crate::system::{Booking, Job, Placement};
use crate::{User, spool};

/// Added to a job's time, for the wrapper to unpack before it and pack after it.
const MARGIN: Span = Span::minutes(1);

/// What is asked of Slurm for one job.
struct Submission<'a> {
    slurm: &'a Slurm,
    view: &'a View,
    placement: &'a Placement,
    /// Each part of a heterogeneous job is a component to Slurm.
    parts: Vec<Ranks>,
    time: Span,
    /// The nodes of the pool that could run the job.
    fit: Vec<&'a Node>,
}

impl<'a> Submission<'a> {
    fn new(
        slurm: &'a Slurm,
        view: &'a View,
        placement: &'a Placement,
        is_sandboxed: bool,
        time: Span,
    ) -> Self {
        let (Booking { pool, shape, .. }, nodes) = (&placement.booking, view.by_host());
        let is_fit = |host: &&String| slurm.manner.unfit.cause(host, is_sandboxed).is_none();
        let fit =
            pool.hosts.iter().filter(is_fit).filter_map(|host| nodes.get(host.as_str()).copied()).collect();
        let parts = vec![Ranks { count: shape.nodes, cpus: shape.each.cpus as u32, nodes: shape.nodes }];
        Self { slurm, view, placement, parts, time, fit }
    }

    /// The parts come from the job's home, and count only if they ask for no more than the contract gives.
    fn with_parts(self, parts: &[Ranks]) -> Self {
        let shape = self.placement.booking.shape;
        // Slurm would add the CPUs that the memory calls for by itself, but each version in another way.
        let per_cpu =
            self.view.partition(self.partition()).and_then(|one| one.most_memory(&self.view.settings).1);
        let with_cpus = |part: &Ranks| {
            let per_task = shape.each.memory.div_ceil(part.count.div_ceil(part.nodes).into());
            Ranks { cpus: part.cpus.max(per_cpu.map_or(0, |bytes| per_task.div_ceil(bytes)) as u32), ..*part }
        };
        let parts: Vec<_> = parts.iter().map(with_cpus).collect();
        let fits = |part: &Ranks| part.count >= part.nodes && self.cpus_of(*part) <= shape.each.cpus;
        let is_sound = parts.iter().all(fits)
            && parts.iter().map(|part| u64::from(part.nodes)).sum::<u64>() == u64::from(shape.nodes);
        if is_sound { Self { parts, ..self } } else { self }
    }

    /// The most CPUs that these tasks take of one node.
    fn cpus_of(&self, ranks: Ranks) -> u64 {
        let step = self.fit.first().map_or(1, |node| node.task_step(&self.view.settings));
        u64::from(ranks.count.div_ceil(ranks.nodes)) * u64::from(ranks.cpus).next_multiple_of(step)
    }

    /// Slurm's name for the kind of GPU that the job has asked for, or for the only one that its nodes have.
    fn gpu_type(&self) -> Option<&'a String> {
        if let Some(kind) = &self.placement.gpu_kind {
            return self.fit.iter().find_map(|node| node.gpus_of(kind)?.kind.as_ref());
        }
        let mut all = self.fit.iter().flat_map(|node| &node.gpus).map(|gpus| gpus.kind.as_ref());
        all.next()?.filter(|first| all.all(|kind| kind == Some(first)))
    }

    fn partition(&self) -> Option<&'a str> {
        self.placement
            .billing
            .partition
            .as_ref()
            .or(self.placement.booking.pool.partition.as_ref())
            .map(String::as_str)
    }

    /// The nodes that the calendar has chosen, or none where Slurm knows better: which nodes are awake, which have a GPU of
    /// one kind free, and which are held by a reservation that it hides.
    fn named_hosts(&self) -> &'a [String] {
        let hosts = &self.placement.booking.hosts;
        let is_plain = |node: &&&Node| !node.is_asleep() && node.is_in(self.partition());
        let plain: BTreeSet<_> = self.fit.iter().filter(is_plain).map(|node| &node.host).collect();
        let knows_better = self.placement.gpu_kind.is_some()
            || self.view.settings.hides_reservations()
            || !hosts.iter().all(|host| plain.contains(host));
        if knows_better && self.placement.reservation.is_none() { &[] } else { hosts }
    }

    /// Whether the job has all of its nodes. A pool may be only a part of each.
    fn is_exclusive(&self) -> bool {
        let Booking { pool, shape: Shape { each, .. }, .. } = &self.placement.booking;
        *each == pool.node
            && self.fit.iter().all(|node| (node.size.cpus, node.size.gpus) == (each.cpus, each.gpus))
    }

    /// The flag that gives each node its share. Slurm 24.11 finds no node for a job that limits its tasks on a node, and
    /// asks for more CPUs there than they take.
    fn spread(&self, ranks: Ranks) -> Option<String> {
        let (booked, tasks) = (self.placement.booking.shape.each.cpus, ranks.count.div_ceil(ranks.nodes));
        let on_node = self.fit.first().zip(self.view.partition(self.partition()));
        let step = on_node.map_or(1, |(node, partition)| node.step_in(partition, &self.view.settings)).max(1);
        let has_all = self.is_exclusive() || self.cpus_of(ranks).next_multiple_of(step) >= booked;
        match ranks.count.is_multiple_of(ranks.nodes) {
            // One node needs no flag, and with it Slurm 22.05 would give a job with a GPU every free socket.
            true if has_all && ranks.nodes == 1 && self.goes_by_socket() => None,
            true if has_all || self.parts.len() > 1 => Some(format!("--ntasks-per-node={tasks}")),
            _ => (self.parts.len() == 1 && !self.is_exclusive()).then(|| format!("--mincpus={booked}")),
        }
    }

    fn goes_by_socket(&self) -> bool {
        let has_such_nodes =
            |partition| self.fit.iter().any(|node| node.goes_by_socket(partition, &self.view.settings));
        self.view.partition(self.partition()).is_some_and(has_such_nodes)
    }

    /// Where Slurm hands out whole sockets, these flags keep a job on as few as it has booked. Slurm would otherwise deal the
    /// tasks out over all free sockets. Version 22.05 needs the second flag for a job with a GPU.
    fn packing(&self, ranks: Ranks) -> Vec<String> {
        if !self.goes_by_socket() {
            return vec![];
        }
        let tasks = ranks.count.div_ceil(ranks.nodes);
        vec!["--distribution=block:block".into(), format!("--ntasks-per-socket={tasks}")]
    }

    /// The flags for one component, which has `hosts` unless Slurm chooses.
    fn component(&self, ranks: Ranks, hosts: &[String]) -> Vec<String> {
        let Placement { booking: Booking { shape, .. }, billing, .. } = self.placement;
        let each = shape.each;
        let mut flags = vec![
            format!("--nodes={}", ranks.nodes),
            format!("--ntasks={}", ranks.count.max(ranks.nodes)),
            format!("--cpus-per-task={}", ranks.cpus),
            format!("--time={}", self.time.0.div_ceil(60_000)),
        ];
        // Slurm refuses any amount of memory on a node whose size it does not know.
        if !self.fit.iter().any(|node| node.is_memory_guessed) {
            flags.push(format!("--mem={}M", self.placement.booking.mebibytes_a_node()));
        }
        flags.extend(self.spread(ranks));
        flags.extend(self.packing(ranks));
        let kind = self.gpu_type().map_or(String::new(), |kind| format!("{kind}:"));
        flags.extend((each.gpus > 0).then(|| format!("--gres=gpu:{kind}{}", each.gpus)));
        let named = [
            ("partition", self.partition()),
            ("account", billing.account.as_deref()),
            ("qos", billing.qos.as_deref()),
        ];
        flags.extend(named.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))));
        // What the site's rule names comes before what the user does.
        let is_ruled =
            |option: &String| flags.iter().any(|flag| flag.split('=').next() == option.split('=').next());
        flags.extend(
            self.placement.options.iter().filter(|option| !is_ruled(option)).cloned().collect::<Vec<_>>(),
        );
        flags.extend(self.is_exclusive().then(|| "--exclusive".into()));
        let reservation = self.placement.reservation.map(|contract| self.slurm.manner.name_of(contract));
        flags.extend(reservation.map(|name| format!("--reservation={name}")));
        flags.extend(if hosts.is_empty() {
            self.exclusion()
        } else {
            Some(format!("--nodelist={}", hostlist::compress(hosts)))
        });
        flags
    }

    /// Keeps a job that Slurm places away from the partition's other nodes.
    fn exclusion(&self) -> Option<String> {
        let fit: BTreeSet<_> = self.fit.iter().map(|node| &node.host).collect();
        let is_member = |node: &&Node| node.is_in(self.partition());
        let members = self.view.nodes.iter().filter(is_member).map(|node| &node.host);
        let list = hostlist::compress(members.filter(|host| !fit.contains(host)));
        (!list.is_empty()).then(|| format!("--exclude={list}"))
    }

    /// `flags` apply to the whole job, and every component bears the `name`.
    fn line(&self, flags: &[&str], name: &str) -> Vec<String> {
        let mut line: Vec<_> = ["sbatch"].iter().chain(flags).map(ToString::to_string).collect();
        let mut hosts = self.named_hosts();
        for (index, part) in self.parts.iter().enumerate() {
            let (own, rest) = hosts.split_at(hosts.len().min(part.nodes as usize));
            line.extend((index > 0).then(|| ":".into()));
            line.push(format!("--job-name={name}"));
            line.extend(self.component(*part, own));
            hosts = rest;
        }
        line
    }
}

impl Slurm {
    /// Submits a job. One that yields goes where Slurm can preempt it, unless Slurm refuses it there.
    pub(super) fn sbatch(&self, job: &Job, has_margin: bool) -> Result<()> {
        let view = self.view()?;
        if job.order.yields
            && let Some(placement) = self.preemptible(&view, &job.placement, job.order.duration + MARGIN)
        {
            match self.sbatch_as(job, (&view, &placement), has_margin) {
                Err(error) if words::of_failure(&error.to_string()).is_some() => {
                    tracing::warn!(
                        "Slurm takes no guest where it could preempt it, so the site will evict it: {error}"
                    );
                }
                answer => return answer,
            }
        }
        self.sbatch_as(job, (&view, &job.placement), has_margin)
    }

    /// The script holds nothing that the job's user chose. The flags do only when they go in under that user's name.
    fn sbatch_as(&self, job: &Job, (view, placement): (&View, &Placement), has_margin: bool) -> Result<()> {
        let order = &job.order;
        let longest =
            if has_margin { placement.booking.pool.longest.max(order.duration) } else { order.duration };
        let submission =
            Submission::new(self, view, placement, order.sandbox, (order.duration + MARGIN).min(longest));
        let [folder, log] =
            [format!("--chdir={}", job.spool.0.display()), format!("--output={}", spool::LOG)];
        let flags = ["--parsable", "--no-requeue", "--export=ALL", "--open-mode=append", &folder, &log];
        let line = submission.with_parts(&order.parts).line(&flags, &self.manner.name_of(job.contract));
        let script = format!("#!/bin/sh\nexec ../{} {IN_BATCH}\n", job.program);
        match self.manner.tools.run(Some(&job.user), &line, &script) {
            // A job that asks for just the longest time that Slurm allows goes without the margin.
            Err(error) if has_margin && words::is_about_time(&error.to_string()) => {
                self.sbatch_as(job, (view, placement), false)
            }
            answer => answer.map(drop),
        }
    }

    /// Asks `sbatch --test-only`. Some of Slurm's limits show only once a job waits in its queue.
    pub(super) fn test(
        &self,
        user: &User,
        placement: &Placement,
        is_sandboxed: bool,
    ) -> Result<Option<Refusal>> {
        let (view, Booking { shape, start, end, .. }) = (self.view()?, &placement.booking);
        let submission = Submission::new(self, &view, placement, is_sandboxed, *end - *start);
        let Some(partition) = view.partition(submission.partition()) else { return Ok(None) };
        if u64::from(shape.nodes) > *partition.node_counts.end() {
            let (name, most) = (&partition.name, partition.node_counts.end());
            let reason =
                format!("Slurm would never start it: PartitionNodeLimit, since {name} has MaxNodes={most}");
            return Ok(Some(Refusal::never(RuleName::BatchRefused, reason)));
        }
        // It prints its answer to standard error.
        let line = submission.line(&["--test-only", "--output=/dev/null"], "intertie-question");
        let said = match self.manner.tools.run_for_both(Some(user), &line, "#!/bin/sh\n") {
            Ok((_, said)) => said,
            Err(error) if error.to_string().contains(words::NO_SUCH_NODES) && !view.is_whole(partition) => {
                let reason = "Slurm has no nodes for it now, as when they are reserved";
                let refusal = Refusal::later(RuleName::BatchLater, reason, None);
                return Ok(view.settings.hides_reservations().then_some(refusal));
            }
            Err(error) => return Ok(words::of_failure(&error.to_string())),
        };
        // The calendar knows all else that could delay the job.
        let start = said.split_once(" to start at ").and_then(|(_, rest)| time(rest.split(' ').next()?));
        let is_hidden = |start: &_| view.settings.hides_reservations() && *start > now() + MARGIN;
        let later = |start| {
            Refusal::later(RuleName::BatchLater, format!("Slurm could start it at {start:.0}"), Some(start))
        };
        Ok(start.filter(is_hidden).map(later))
    }
}
