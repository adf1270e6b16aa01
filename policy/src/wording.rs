//! Amounts in a refusal's words: only the resource that falls short.

use std::fmt;

use intertie_protocol::{Amount, Size};

#[derive(Clone, Copy)]
enum Resource {
    Cpus,
    Memory,
    Gpus,
}

/// One resource of an amount.
#[derive(Clone, Copy)]
pub(crate) struct Asked(Resource, Amount);

impl Asked {
    /// The first resource of `asked` that exceeds `room`, or else its CPUs.
    pub(crate) fn short_of(asked: Amount, room: Amount) -> Self {
        let resource = match () {
            () if asked.cpus > room.cpus => Resource::Cpus,
            () if asked.gpus > room.gpus => Resource::Gpus,
            () if asked.memory > room.memory => Resource::Memory,
            () => Resource::Cpus,
        };
        Self(resource, asked)
    }

    /// The same resource of another amount.
    pub(crate) fn of(self, amount: Amount) -> Self {
        Self(self.0, amount)
    }
}

impl fmt::Display for Asked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        match *self {
            Self(Resource::Cpus, Amount { cpus, .. }) => write!(f, "{cpus} CPU{}", plural(cpus)),
            Self(Resource::Memory, Amount { memory, .. }) => write!(f, "{} of memory", Size(memory)),
            Self(Resource::Gpus, Amount { gpus, .. }) => write!(f, "{gpus} GPU{}", plural(gpus)),
        }
    }
}
