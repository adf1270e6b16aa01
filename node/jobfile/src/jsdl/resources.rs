//! `<Resources>`: each element is turned into a bound or a condition on the pool, or refused.

use intertie_api_types::component::{Component, Model};
use intertie_protocol::{Span, Task};
use intertie_slurm_syntax::constraint;
use intertie_slurm_syntax::features::attribute;
use intertie_slurm_syntax::text::quoted;

use super::Reading;
use super::application::Application;
use super::clauses::{Bounds, Clause};
use super::range::Set;
use super::xml::Node;
use crate::{Fault, fault, require};

const KNOWN: &str = "CandidateHosts FileSystem ExclusiveExecution OperatingSystem CPUArchitecture IndividualCPUSpeed \
    IndividualCPUTime IndividualCPUCount IndividualNetworkBandwidth IndividualPhysicalMemory IndividualVirtualMemory \
    IndividualDiskSpace TotalCPUTime TotalCPUCount TotalPhysicalMemory TotalVirtualMemory TotalDiskSpace TotalResourceCount \
    Resources Model Constraint IndividualGPUCount TotalGPUCount";

/// What holds for the whole job, whichever clause says it.
#[derive(Default)]
struct Whole {
    speeds: Set,
    cpu_time: Bounds,
    clauses: usize,
}

impl Reading<'_> {
    pub(super) fn resources(&mut self, description: Node, application: &Application) -> Result<(), Fault> {
        let (mut whole, above) = (Whole::default(), Clause { line: description.line(), ..Clause::default() });
        let mut clauses = description
            .all("Resources")
            .map(|node| self.clause(node, &above, &mut whole))
            .collect::<Result<Vec<_>, _>>()?;
        let mut top =
            if clauses.len() == 1 { clauses.remove(0) } else { Clause { children: clauses, ..above } };
        application.bound(&mut top);
        let mut solved = self.of.solved.borrow_mut();
        let solution = solved
            .take()
            .filter(|(clause, _)| *clause == top)
            .map_or_else(|| top.solve(), |(_, solution)| solution);
        self.job.parts = solution
            .clone()
            .map_err(|(line, why)| self.refuse_at(line, why))
            .unwrap_or_else(|()| vec![Component::default()]);
        *solved = Some((top, solution));
        self.job.has_tasks |= self.job.parts.len() > 1;
        let cpus = self.job.parts.iter().map(Component::all_cpus).fold(0, u64::saturating_add).max(1);
        // A CPU is the job's for as long as it runs, so its CPU time is its time.
        let seconds = application.wall_time.or(whole.cpu_time.each.longest()).or(whole
            .cpu_time
            .total
            .longest()
            .map(|all| all.div_ceil(cpus)));
        self.job.time = seconds.map(Span::seconds);
        if !whole.speeds.is_open() {
            let small = |speed: u64| speed.try_into().unwrap_or(u32::MAX);
            self.job.speeds = whole
                .speeds
                .0
                .iter()
                .map(|(low, high)| (small(*low), small(*high)))
                .chain([(0, 0)])
                .collect();
        }
        Ok(())
    }

    fn clause(&mut self, node: Node, above: &Clause, whole: &mut Whole) -> Result<Clause, Fault> {
        whole.clauses += 1;
        if whole.clauses > Task::MOST_PARTS / 4 {
            return fault(node.line(), "a job has at most 32 resource clauses");
        }
        self.pass_over(node, KNOWN);
        self.conditions(node)?;
        let mut bounds = |each, total, inherited: &Set| {
            Ok(Bounds {
                each: self.range(node, each, 1.0)?.and(inherited),
                total: self.range(node, total, 1.0)?,
            })
        };
        let cpus = bounds("IndividualCPUCount", "TotalCPUCount", &above.cpus.each)?;
        let gpus = bounds("IndividualGPUCount", "TotalGPUCount", &above.gpus.each)?;
        let mut memory = bounds("IndividualPhysicalMemory", "TotalPhysicalMemory", &above.memory.each)?;
        let swappable = bounds("IndividualVirtualMemory", "TotalVirtualMemory", &Set::default())?;
        let time = bounds("IndividualCPUTime", "TotalCPUTime", &whole.cpu_time.each)?;
        whole.cpu_time = Bounds { total: time.total.and(&whole.cpu_time.total), ..time };
        // A job has no swap, so its virtual memory is its physical memory.
        for (real, swappable) in [(&mut memory.each, swappable.each), (&mut memory.total, swappable.total)] {
            let least = swappable.members().next().unwrap_or(0);
            *real = if real.is_open() {
                swappable
            } else {
                Some(real.and(&Set::between(least, u64::MAX)))
                    .filter(|set| !set.0.is_empty())
                    .unwrap_or(Set::between(least, least))
            };
        }
        whole.speeds = self.range(node, "IndividualCPUSpeed", 1e6)?.and(&whole.speeds);
        let nodes = self.range(node, "TotalResourceCount", 1.0)?;
        let model = self.model(node)?.or(above.model);
        let mut clause = Clause { line: node.line(), nodes, cpus, memory, gpus, model, ..Clause::default() };
        clause.children = node
            .all("Resources")
            .map(|child| self.clause(child, &clause, whole))
            .collect::<Result<_, _>>()?;
        Ok(clause)
    }

    fn model(&mut self, node: Node) -> Result<Option<Model>, Fault> {
        let is_exclusive =
            match node.only("ExclusiveExecution")?.map(|flag| (flag.line(), flag.text().to_lowercase())) {
                Some((_, word)) if ["true", "1"].contains(&word.as_str()) => true,
                Some((line, word)) if !["false", "0"].contains(&word.as_str()) => {
                    return fault(line, "<ExclusiveExecution> is true or false");
                }
                _ => false,
            };
        let Some(named) = node.only("Model")? else { return Ok(is_exclusive.then_some(Model::Physical)) };
        let model = clap::ValueEnum::from_str(named.text(), true).ok();
        match model {
            None => self.refuse(
                named,
                &format!("{} is none of spaceshare, physical and virtual", quoted(named.text())),
            ),
            Some(Model::Spaceshare | Model::Virtual) if is_exclusive => {
                self.refuse(named, "ExclusiveExecution asks for physical")
            }
            Some(_) => {}
        }
        Ok(model)
    }

    fn conditions(&mut self, node: Node) -> Result<(), Fault> {
        for hosts in node.all("CandidateHosts") {
            self.refuse(hosts, "a job cannot choose its hosts; choose a site with --at");
        }
        for name in ["IndividualDiskSpace", "TotalDiskSpace", "IndividualNetworkBandwidth"] {
            self.unmeasured(node, name)?;
        }
        for system in node.all("FileSystem") {
            self.unmeasured(system, "DiskSpace")?;
            system
                .all("MountPoint")
                .chain(system.all("MountSource"))
                .for_each(|mount| self.refuse(mount, "a job has only its working folder"));
        }
        for detail in node.all("OperatingSystem").flat_map(Node::descendants) {
            match detail.name() {
                "OperatingSystemName" | "OperatingSystem" | "OperatingSystemType"
                    if !detail.text().is_empty() && !detail.text().eq_ignore_ascii_case("linux") =>
                {
                    self.refuse(detail, "every site runs Linux")
                }
                "OperatingSystemVersion" => self.refuse(detail, "sites do not state theirs"),
                _ => {}
            }
        }
        node.all("CPUArchitecture")
            .for_each(|architecture| self.pass_over(architecture, "CPUArchitectureName"));
        for name in
            node.all("CPUArchitecture").flat_map(|architecture| architecture.all("CPUArchitectureName"))
        {
            let alike = match name.text().to_ascii_lowercase().as_str() {
                "x86" => vec!["x86", "x86_64"],
                "arm" => vec!["arm", "aarch64"],
                _ => vec![name.text()],
            };
            let sets = alike.into_iter().filter_map(attribute).map(|name| vec![name]).collect();
            require(&mut self.job.hardware, &sets, name.line())?;
        }
        for written in node.all("Constraint") {
            let sets = constraint::read(written.text()).or_else(|cause| fault(written.line(), cause))?;
            require(&mut self.job.constraint, &sets, written.line())?;
        }
        Ok(())
    }

    /// Reads a resource that no site books. Only a range that includes zero can be honoured.
    fn unmeasured<'a>(&mut self, parent: Node<'a>, name: &'a str) -> Result<(), Fault> {
        match (self.range(parent, name, 1.0)?, parent.only(name)?) {
            (set, Some(node)) if !set.has(0) => {
                self.refuse(node, "no site books that; remove it to take what there is")
            }
            (set, Some(node)) if !set.is_open() => self.warn(node, "is not enforced"),
            _ => {}
        }
        Ok(())
    }
}
