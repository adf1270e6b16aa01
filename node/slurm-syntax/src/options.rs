//! The options of `sbatch` and `srun` from Slurm 22.05 to 26.05, read as `getopt_long` reads them.

use crate::text::quoted;

/// A list of long names, each after its letter if it has one. A name that ends in `=` takes a value, and
/// one that ends in `?` may have a value attached. A `+` marks an option that Slurm 22.05 does not have.
pub struct Table(&'static str);

const SHARED: &str = "A,account= acctg-freq= +autocomplete= bb= bbf= b,begin= D,chdir= cluster= cluster-constraint= \
    M,clusters= comment= +consolidate-segments C,constraint= container= +container-id= +container-type= context= contiguous \
    S,core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c,cpus-per-task= deadline= delay-boot= d,dependency= \
    m,distribution= e,error= x,exclude= exclusive? export= +extra= B,extra-node-info= gid= gpu-bind= gpu-freq= G,gpus= \
    gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h,help hint= H,hold i,input= J,job-name= L,licenses= \
    mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= +mem-update= mincpus= network= nice? \
    k,no-kill? F,nodefile= w,nodelist= N,nodes= n,ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= \
    ntasks-per-socket= ntasks-per-tres= +oom-kill-step? open-mode= o,output= O,overcommit s,oversubscribe p,partition= \
    power= prefer= priority= profile= propagate? q,qos= Q,quiet reboot reservation= +resources= +segment= signal= \
    sockets-per-node= spread-job +spread-segments +stepmgr switches= tasks-per-node= test-only thread-spec= \
    threads-per-core= t,time= time-min= tmp= +tres-bind= +tres-per-task= uid= usage use-min-nodes v,verbose V,version wckey=";

pub const SBATCH: Table = Table(
    "a,array= batch= export-file= +external get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue? \
    +resv-ports? W,wait wait-all-nodes= wrap=",
);

pub const SRUN: Table = Table(
    "accel-bind= +async bcast? bcast-exclude= compress? cpu-bind= cpu_bind= debugger-test X,disable-status epilog= exact \
    +external-launcher? het-group= +ignore-signals= I,immediate? interactive jobid= K,kill-on-bad-exit? l,label mpi= \
    msg-timeout= multi-prog Z,no-allocate overlap? pack-group= +parsable E,preserve-env prolog= pty? quit-on-interrupt \
    r,relative= resv-ports? send-libs? slurmd-debug= task-epilog= task-prolog= T,threads= +treewidth= u,unbuffered W,wait= \
    +wait-for-children whole x11?",
);

/// Whether an option takes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Flag,
    Value,
    /// The value may be left out. If it is given, it is attached, as in `--nice=5`.
    OptionalValue,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub letter: Option<char>,
    pub name: &'static str,
    pub kind: Kind,
    is_recent: bool,
}

#[derive(Clone, Debug)]
pub struct Given {
    /// The long name, in full. The name of an unknown option is kept as it was written, with its dashes.
    pub name: String,
    /// This is empty for an option that was given without a value.
    pub value: String,
}

/// Some options have two long names. This gives the one that the rest of the code uses.
pub fn usual_name(name: &str) -> &str {
    match name {
        "tasks-per-node" => "ntasks-per-node",
        "ntasks-per-tres" => "ntasks-per-gpu",
        "pack-group" => "het-group",
        "cluster" => "clusters",
        _ => name,
    }
}

impl Table {
    pub fn entries(&self) -> impl Iterator<Item = Entry> + Clone {
        SHARED.split(' ').chain(self.0.split(' ')).map(|entry| {
            let (letter, rest) = entry.split_once(',').unwrap_or(("", entry));
            let kind = match rest.chars().next_back() {
                Some('=') => Kind::Value,
                Some('?') => Kind::OptionalValue,
                _ => Kind::Flag,
            };
            let name = rest.trim_matches(['+', '=', '?']);
            Entry { letter: letter.chars().next(), name, kind, is_recent: rest.starts_with('+') }
        })
    }

    /// Reads up to the first word that is no option, and also gives the words from there on.
    pub fn read<'a>(&self, mut words: &'a [String]) -> Result<(Vec<Given>, &'a [String]), String> {
        let mut given = Vec::new();
        while let Some((word, rest)) = words.split_first().filter(|(word, _)| is_option(word)) {
            words = rest;
            if word == "--" {
                break;
            }
            given.extend(self.read_word(word, &mut words)?);
        }
        Ok((given, words))
    }

    /// Reads one word that begins with a dash. A value that is not attached to it is taken from `rest`.
    pub fn read_word(&self, word: &str, rest: &mut &[String]) -> Result<Vec<Given>, String> {
        let mut take = |name: &str, kind, attached: Option<&str>| {
            let value = match (attached, kind) {
                (None, Kind::Value) => {
                    rest.split_off_first().ok_or_else(|| format!("--{name} needs a value"))?
                }
                _ => attached.unwrap_or_default(),
            };
            Ok::<_, String>(Given { name: usual_name(name).into(), value: value.into() })
        };
        if let Some(long) = word.strip_prefix("--") {
            let (typed, value) =
                long.split_once('=').map_or((long, None), |(typed, value)| (typed, Some(value)));
            let known = self.complete(&typed.to_ascii_lowercase())?.map(|entry| (entry.name, entry.kind));
            let (name, kind) = known.unwrap_or((&word[..2 + typed.len()], Kind::Flag));
            return Ok(vec![take(name, kind, value)?]);
        }
        let mut given = Vec::new();
        for (at, letter) in word.char_indices().skip(1) {
            let known = self.entries().find(|entry| entry.letter == Some(letter));
            let entry =
                known.ok_or_else(|| format!("{} is no option; a long one has two dashes", quoted(word)))?;
            let attached = &word[at + letter.len_utf8()..];
            let value = Some(attached).filter(|attached| !attached.is_empty() && entry.kind != Kind::Flag);
            given.push(take(entry.name, entry.kind, value)?);
            if entry.kind != Kind::Flag {
                break;
            }
        }
        Ok(given)
    }

    /// An abbreviation that Slurm 22.05 understands keeps its meaning, even if a later option begins the same way.
    fn complete(&self, typed: &str) -> Result<Option<Entry>, String> {
        let mut found: Vec<_> = self.entries().filter(|entry| entry.name.starts_with(typed)).collect();
        if let Some(exact) = found.iter().find(|entry| entry.name == typed) {
            return Ok(Some(*exact));
        }
        if found.iter().any(|entry| !entry.is_recent) {
            found.retain(|entry| !entry.is_recent);
        }
        match found[..] {
            [one, other, ..] => {
                Err(format!("--{typed} could be --{} or --{}; write it in full", one.name, other.name))
            }
            _ => Ok(found.pop()),
        }
    }

    /// The option that was most likely meant by a name that the table does not have.
    pub fn nearest(&self, typed: &str) -> Option<&'static str> {
        let typed = typed[..typed.floor_char_boundary(40)].trim_start_matches('-').to_ascii_lowercase();
        let likeness =
            |entry: Entry| ((strsim::jaro_winkler(&typed, entry.name) * 1000.0) as u32, entry.name);
        self.entries().map(likeness).max().filter(|(likeness, _)| *likeness >= 800).map(|(_, name)| name)
    }
}

pub fn is_option(word: &str) -> bool {
    word.starts_with('-') && word.len() > 1
}
