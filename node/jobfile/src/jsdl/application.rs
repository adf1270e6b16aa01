//! `<Application>`: POSIX (GFD.136), HPC Profile (GFD.111) and SPMD (GFD.115).

use intertie_api_types::preamble::after;
use intertie_host::paths::beneath;
use intertie_slurm_syntax::text::quoted;

use super::Reading;
use super::clauses::Clause;
use super::range::Set;
use super::xml::Node;
use crate::{Fault, Input, fault};

/// Each entry has an element's name, its flag of `ulimit`, and how many of the element's units make one unit of `ulimit`.
const LIMITS: [(&str, char, u64); 8] = [
    ("FileSizeLimit", 'f', 512),
    ("CoreDumpLimit", 'c', 512),
    ("DataSegmentLimit", 'd', 1024),
    ("LockedMemoryLimit", 'l', 1024),
    ("OpenDescriptorsLimit", 'n', 1),
    ("StackSizeLimit", 's', 1024),
    ("CPUTimeLimit", 't', 1),
    ("VirtualMemoryLimit", 'v', 1024),
];
const KNOWN: &str = "Executable Argument Input Output Error WorkingDirectory Environment WallTimeLimit MemoryLimit \
    FileSizeLimit CoreDumpLimit DataSegmentLimit LockedMemoryLimit OpenDescriptorsLimit StackSizeLimit CPUTimeLimit \
    VirtualMemoryLimit PipeSizeLimit ProcessCountLimit ThreadCountLimit UserName GroupName NumberOfProcesses \
    ProcessesPerHost ThreadsPerProcess SPMDVariation";

#[derive(Default)]
pub(super) struct Application {
    command: Vec<String>,
    pub(super) input: Option<String>,
    pub(super) output: Option<String>,
    pub(super) error: Option<String>,
    /// The folder in which the command starts, beneath the job's working folder.
    pub(super) folder: Option<String>,
    limits: String,
    pub(super) wall_time: Option<u64>,
    memory: Option<u64>,
    spmd: Option<Spmd>,
}

struct Spmd {
    processes: Option<u64>,
    per_host: Option<u64>,
    threads: u64,
    /// Whether a process has all of a node's CPUs as threads.
    fills_node: bool,
    is_mpi: bool,
}

/// Returns the path that an element names. Every file system but the root stands for the job's working folder.
fn path(node: Node, text: &str) -> String {
    match node.attribute("filesystemName") {
        Some("ROOT") => format!("/{}", text.trim_start_matches('/')),
        Some(_) if text.is_empty() => ".".into(),
        _ => text.into(),
    }
}

impl Application {
    /// Adds to `clause` what the application says of the job's size.
    pub(super) fn bound(&self, clause: &mut Clause) {
        let from = |least| Set::between(least, u64::MAX);
        if let Some(bytes) = self.memory.filter(|_| {
            clause.memory.each.is_open() && clause.memory.total.is_open() && clause.children.is_empty()
        }) {
            clause.memory.each = Set::between(bytes, bytes);
        }
        let Some(Spmd { processes, per_host, threads, fills_node, .. }) = self.spmd else { return };
        clause.grain = Some(threads);
        if let Some(processes) = processes {
            clause.cpus.total = clause.cpus.total.and(&from(processes.saturating_mul(threads)));
            if let Some(nodes) = per_host.or(fills_node.then_some(1)).map(|each| processes.div_ceil(each)) {
                clause.nodes = clause.nodes.and(&Set::between(nodes, nodes));
            }
        }
        clause.cpus.each = clause.cpus.each.and(&from(
            per_host.map_or(0, |each| each.min(processes.unwrap_or(each)).saturating_mul(threads)),
        ));
    }
}

impl Reading<'_> {
    pub(super) fn application(&mut self, description: Node) -> Result<Application, Fault> {
        let (outer, mut read) = (description.only("Application")?, Application::default());
        let kinds = ["POSIXApplication", "HPCProfileApplication", "SPMDApplication"];
        outer.into_iter().for_each(|outer| {
            self.pass_over(
                outer,
                &format!("ApplicationName ApplicationVersion Description {}", kinds.join(" ")),
            )
        });
        let mut inner =
            outer.into_iter().flat_map(|outer| kinds.into_iter().flat_map(move |kind| outer.all(kind)));
        let node = inner.next();
        if let Some(second) = inner.next() {
            return fault(second.line(), "this is a second application; keep one");
        }
        let program = node
            .map(|node| node.only("Executable"))
            .transpose()?
            .flatten()
            .filter(|program| !program.text().is_empty());
        match (program, outer.map(|outer| outer.only("ApplicationName")).transpose()?.flatten()) {
            (Some(program), _) => read.command.push(path(program, program.text())),
            (None, Some(name)) => {
                let name_it = format!("name the <Executable> of {}", quoted(name.text()));
                self.refuse(name, &format!("sites keep no list of applications; {name_it}"));
            }
            (None, None) => self.refuse_at(
                outer.unwrap_or(description).line(),
                "Application cannot be honoured: it needs a POSIX, HPC \
                 Profile or SPMD application with an <Executable>"
                    .into(),
            ),
        }
        let Some(node) = node else { return Ok(read) };
        self.pass_over(node, KNOWN);
        read.command.extend(node.all("Argument").map(|argument| path(argument, argument.value())));
        for variable in node.all("Environment") {
            let Some(name) = variable.attribute("name") else {
                return fault(variable.line(), "<Environment> needs a name=\"...\"");
            };
            self.job.env.insert(name.into(), path(variable, variable.value()));
        }
        let file = |name| {
            Ok(node.only(name)?.filter(|file| !file.text().is_empty()).map(|file| path(file, file.text())))
        };
        (read.input, read.output, read.error, read.folder) =
            (file("Input")?, file("Output")?, file("Error")?, file("WorkingDirectory")?);
        if let Some(folder) = node
            .only("WorkingDirectory")?
            .filter(|_| read.folder.take_if(|folder| beneath(folder.as_ref()).is_none()).is_some())
        {
            self.warn(folder, "is ignored: the job runs in a folder of its own");
        }
        for element in node.children().filter(|element| !element.is_foreign()) {
            match element.name() {
                "UserName" | "GroupName" => {
                    self.refuse(element, "the site that runs a job chooses its account")
                }
                "PipeSizeLimit" | "ProcessCountLimit" | "ThreadCountLimit" => {
                    self.refuse(element, "the site sets that limit")
                }
                _ => {}
            }
        }
        let number =
            |name| node.only(name)?.filter(|number| !number.text().is_empty()).map(Node::whole).transpose();
        for (name, flag, unit) in LIMITS {
            read.limits.extend(number(name)?.map(|limit| format!("ulimit -S -{flag} {}; ", limit / unit)));
        }
        let positive = |name| Ok(number(name)?.filter(|number| *number > 0));
        (read.wall_time, read.memory) = (positive("WallTimeLimit")?, positive("MemoryLimit")?);
        if node.name() == "SPMDApplication" {
            let variation = node.only("SPMDVariation")?;
            let is = |kind: &str| {
                variation.is_some_and(|variation| {
                    variation
                        .text()
                        .to_ascii_uppercase()
                        .rsplit('/')
                        .next()
                        .is_some_and(|name| name.contains(kind))
                })
            };
            variation
                .filter(|_| is("PVM") || is("POE"))
                .into_iter()
                .for_each(|variation| self.refuse(variation, "only MPI and plain processes are started"));
            let fills_node =
                node.all("ThreadsPerProcess").any(|threads| threads.is_set("actualIndividualCPUCount"));
            let (processes, per_host, threads) = (
                positive("NumberOfProcesses")?,
                positive("ProcessesPerHost")?,
                positive("ThreadsPerProcess")?,
            );
            let per_host = per_host.or(fills_node.then_some(1));
            read.spmd = Some(Spmd {
                processes,
                per_host,
                threads: threads.unwrap_or(1),
                fills_node: fills_node && per_host == Some(1),
                is_mpi: is("MPI") || is("MVAPICH"),
            });
        }
        Ok(read)
    }

    /// Builds the job's command. The job's size and its inputs must be known by now.
    pub(super) fn command(
        &mut self,
        Application { mut command, input, folder, mut limits, spmd, .. }: Application,
    ) {
        let within = |name: &str| super::staging::within(folder.as_deref(), name);
        for staged in &mut self.job.inputs {
            if let (Input::File { name, is_program, .. }, Some(program)) = (staged, command.first_mut())
                && *name == within(program)
            {
                (*is_program, *program) = (true, format!("./{program}"));
            }
        }
        let mut values = Vec::new();
        for (value, use_of_it) in
            [(&folder, "mkdir -p -- \"$N\"; cd -- \"$N\"; "), (&input, "exec <\"$N\"; ")]
        {
            values.extend(value.clone());
            limits.extend(value.as_ref().map(|_| use_of_it.replace('N', &values.len().to_string())));
        }
        if let Some(spmd) = spmd {
            let (cpus, nodes) =
                self.job.parts.iter().fold((0, 0), |sum, part| {
                    (sum.0 + part.all_cpus(), sum.1 + u64::from(part.least_nodes()))
                });
            let count = spmd
                .processes
                .or(spmd.per_host.map(|each| each.saturating_mul(nodes)))
                .unwrap_or(cpus / spmd.threads);
            let threads = if spmd.fills_node { cpus / nodes } else { spmd.threads };
            self.job.env.entry("OMP_NUM_THREADS".into()).or_insert(threads.to_string());
            self.job.has_tasks = true;
            // A site without MPI has no program that needs it.
            let starter = if spmd.is_mpi { "$(command -v mpiexec || echo srun)" } else { "srun" };
            let start = [
                "/bin/sh".into(),
                "-c".into(),
                format!("exec {starter} -n {count} \"$@\""),
                "intertie".into(),
            ];
            command = start.into_iter().chain(command).collect();
        }
        self.job.command = if limits.is_empty() { command } else { after(&limits, values, command) };
    }
}
