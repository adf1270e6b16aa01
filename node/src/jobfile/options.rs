//! The options of `sbatch` and `srun`, read as `getopt_long` does.

use super::quoted;

/// Each is a long name, after its letter if it has one. `=` takes a value, and `?` may have one attached.
pub(crate) struct Table(&'static str);

const SHARED: &str = "A,account= acctg-freq= bb= bbf= b,begin= D,chdir= cluster= cluster-constraint= M,clusters= comment= \
    C,constraint= container= contiguous S,core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c,cpus-per-task= deadline= \
    delay-boot= d,dependency= m,distribution= e,error= x,exclude= exclusive? export= B,extra-node-info= gid= gpu-bind= \
    gpu-freq= G,gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= hint= H,hold i,input= J,job-name= \
    L,licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice? \
    k,no-kill? F,nodefile= w,nodelist= N,nodes= n,ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= \
    ntasks-per-socket= open-mode= o,output= O,overcommit s,oversubscribe p,partition= power= prefer= priority= profile= \
    propagate? q,qos= Q,quiet reboot reservation= signal= sockets-per-node= spread-job switches= tasks-per-node= \
    thread-spec= threads-per-core= t,time= time-min= tmp= tres-per-task= uid= use-min-nodes v,verbose wckey=";

pub(crate) const SBATCH: Table = Table(
    "a,array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue test-only W,wait \
    wait-all-nodes= wrap=",
);

pub(crate) const SRUN: Table = Table(
    "accel-bind= bcast? compress? cpu-bind= cpu_bind= X,disable-status epilog= exact het-group= I,immediate? jobid= \
    K,kill-on-bad-exit? l,label mpi= multi-prog overlap E,preserve-env prolog= pty quit-on-interrupt r,relative= resv-ports? \
    slurmd-debug= task-epilog= task-prolog= T,threads= u,unbuffered W,wait=",
);

#[derive(Clone, Debug)]
pub(crate) struct Given {
    /// The long one, in full. That of an unknown option is as it was written, with its dashes.
    pub(crate) name: String,
    pub(crate) value: String,
}

impl Table {
    /// The letter, the long name, and `=`, `?` or nothing.
    fn entries(&self) -> impl Iterator<Item = (&'static str, &'static str, &'static str)> + Clone {
        SHARED.split(' ').chain(self.0.split(' ')).map(|entry| {
            let (letter, rest) = entry.split_once(',').unwrap_or(("", entry));
            let name = rest.trim_end_matches(['=', '?']);
            (letter, name, &rest[name.len()..])
        })
    }

    /// Up to the first word that is no option. Gives the words from there on too.
    pub(crate) fn read<'a>(&self, mut words: &'a [String]) -> Result<(Vec<Given>, &'a [String]), String> {
        let mut given = Vec::new();
        while let Some((word, mut rest)) =
            words.split_first().filter(|(word, _)| word.starts_with('-') && word.len() > 1)
        {
            let mut take = |name: &str, kind, attached: Option<&str>| {
                let value = match (attached, kind) {
                    (None, "=") => rest.split_off_first().ok_or_else(|| format!("--{name} needs a value"))?,
                    _ => attached.unwrap_or_default(),
                };
                let name = if name == "tasks-per-node" { "ntasks-per-node" } else { name };
                given.push(Given { name: name.into(), value: value.into() });
                Ok::<_, String>(())
            };
            match word.strip_prefix("--") {
                Some("") => return Ok((given, rest)),
                Some(long) => {
                    let (typed, value) =
                        long.split_once('=').map_or((long, None), |(typed, value)| (typed, Some(value)));
                    let (name, kind) =
                        self.complete(&typed.to_ascii_lowercase())?.unwrap_or((&word[..2 + typed.len()], ""));
                    take(name, kind, value)?;
                }
                None => {
                    for (at, letter) in word.char_indices().skip(1) {
                        let (letter, attached) = word[at..].split_at(letter.len_utf8());
                        let known = self.entries().find(|entry| entry.0 == letter);
                        let (_, name, kind) = known.ok_or_else(|| {
                            format!("{} is no option; a long one has two dashes", quoted(word))
                        })?;
                        take(
                            name,
                            kind,
                            Some(attached).filter(|attached| !attached.is_empty() && !kind.is_empty()),
                        )?;
                        if !kind.is_empty() {
                            break;
                        }
                    }
                }
            }
            words = rest;
        }
        Ok((given, words))
    }

    fn complete(&self, typed: &str) -> Result<Option<(&'static str, &'static str)>, String> {
        let found: Vec<_> = self
            .entries()
            .filter(|entry| entry.1.starts_with(typed))
            .map(|(_, name, kind)| (name, kind))
            .collect();
        match (found.iter().find(|(name, _)| *name == typed), &found[..]) {
            (Some(one), _) | (None, [one]) => Ok(Some(*one)),
            (None, []) => Ok(None),
            (None, [one, other, ..]) => {
                Err(format!("--{typed} could be --{} or --{}; write it in full", one.0, other.0))
            }
        }
    }
}
