//! What a request needs of a pool besides room.

use std::borrow::Cow;

use intertie_protocol::{Amount, Name, Pool, Refusal, RuleName};

use crate::demand::check_firm;
use crate::portions::gpu_kinds;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    /// The pool has all the attributes of one of these sets, if there are any.
    pub attributes: Vec<Vec<Name>>,
    /// Its speed is in one of these closed ranges, if there are any.
    pub speeds: Vec<(u32, u32)>,
    /// Whether its start must be guaranteed.
    pub firm: bool,
}

fn has(pool: &Pool, name: &Name) -> bool {
    // A newer C library runs the programs of an older one.
    let glibc = |name: &Name| name.as_str().strip_prefix("glibc-2.")?.parse::<u32>().ok();
    let wanted = glibc(name);
    pool.attributes.iter().any(|own| own.matches(name.as_str()) || wanted.is_some() && glibc(own) >= wanted)
}

impl Traits {
    /// The kinds of GPU that the request names, with the number of each on a node, if the pool's nodes have several kinds.
    fn gpu_kinds<'a>(&'a self, pool: &'a Pool) -> impl Iterator<Item = (&'a Name, u64)> {
        let met = self.attributes.iter().find(|all| all.iter().all(|name| has(pool, name)));
        gpu_kinds(pool)
            .filter_map(move |(kind, count)| Some((met?.iter().find(|name| name.matches(kind))?, count)))
    }

    /// The kind that the request's GPUs must have, where the pool has others too.
    pub fn gpu_kind(&self, pool: &Pool) -> Option<Name> {
        self.gpu_kinds(pool).next().map(|(kind, _)| kind.clone())
    }

    /// The pool with only those GPUs that the request can use.
    pub fn narrow<'a>(&self, pool: &'a Pool) -> Cow<'a, Pool> {
        match self.gpu_kinds(pool).next() {
            Some((_, count)) => {
                let node = Amount { gpus: count.min(pool.node.gpus), ..pool.node };
                Cow::Owned(Pool { node, ..pool.clone() })
            }
            None => Cow::Borrowed(pool),
        }
    }

    pub fn check(&self, pool: &Pool) -> Result<(), Refusal> {
        let has = |name: &Name| has(pool, name);
        if !self.attributes.is_empty() && !self.attributes.iter().any(|all| all.iter().all(has)) {
            let list =
                |names: &[Name]| names.iter().take(8).map(Name::as_str).collect::<Vec<_>>().join(" and ");
            let lacking =
                |all: &Vec<Name>| list(&all.iter().filter(|name| !has(name)).cloned().collect::<Vec<_>>());
            let wanted = self.attributes.iter().take(4).map(lacking).collect::<Vec<_>>().join(", or ");
            let reason = format!("needs the attribute {wanted}, which pool {} lacks", pool.name);
            return Err(Refusal::never(RuleName::PoolAttributes, reason));
        }
        if !self.speeds.is_empty()
            && !self.speeds.iter().any(|(low, high)| (low..=high).contains(&&pool.speed))
        {
            let reason = format!("needs another CPU speed than the {} MHz of pool {}", pool.speed, pool.name);
            return Err(Refusal::never(RuleName::PoolSpeed, reason));
        }
        if self.gpu_kinds(pool).count() > 1 {
            let reason =
                format!("names several kinds of GPU, and pool {} gives a portable job one kind", pool.name);
            return Err(Refusal::never(RuleName::PoolAttributes, reason));
        }
        if self.firm { check_firm(pool) } else { Ok(()) }
    }
}
