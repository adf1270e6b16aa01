//! The means to convert between a stored type and the core's type of the same shape.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use intertie_protocol::{Hash, JobId, Name, Signed, SiteId, Span, Tally, Time, VoId};

/// A stored type that holds all that a `Core` holds.
pub(super) trait Mirror<Core> {
    fn of(core: &Core) -> Self;
    fn into_core(self) -> Core;
}

/// Implements [`Mirror`] for a struct or an enum, given all of its fields or variants. The patterns are exhaustive on
/// both sides. If the core renames a struct's field, write `stored_name: core_name`, since the stored name must stay.
macro_rules! mirror {
    (struct $stored:ty = $core:path { $($field:ident $(: $renamed:ident)?),* $(,)? }) => {
        impl Mirror<$core> for $stored {
            fn of(core: &$core) -> Self {
                let $core { $($($renamed:)? $field),* } = core;
                Self { $($field: Mirror::of($field)),* }
            }

            fn into_core(self) -> $core {
                let Self { $($field),* } = self;
                $(let $field = $field.into_core();)*
                $core { $($($renamed:)? $field),* }
            }
        }
    };
    (enum $stored:ty = $core:ty { $($variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?),* $(,)? }) => {
        impl Mirror<$core> for $stored {
            fn of(core: &$core) -> Self {
                type Core = $core;
                match core {
                    $(Core::$variant $(($($item),*))? $({ $($field),* })? =>
                        Self::$variant $(($(Mirror::of($item)),*))? $({ $($field: Mirror::of($field)),* })?,)*
                }
            }

            fn into_core(self) -> $core {
                type Core = $core;
                match self {
                    $(Self::$variant $(($($item),*))? $({ $($field),* })? =>
                        Core::$variant $(($($item.into_core()),*))? $({ $($field: $field.into_core()),* })?,)*
                }
            }
        }
    };
}

/// Implements [`Mirror`] for types that are stored as they are. No type of the core or of the policy may be listed.
macro_rules! verbatim {
    ($($type:ty),* $(,)?) => {$(
        impl Mirror<Self> for $type {
            fn of(core: &Self) -> Self {
                Clone::clone(core)
            }

            fn into_core(self) -> Self {
                self
            }
        }
    )*};
}

pub(super) use mirror;
pub(super) use verbatim;

verbatim!(bool, u8, u32, u64, [u8; 32], String, PathBuf, Range<u64>, Range<Time>, BTreeSet<SiteId>);
verbatim!(Hash, JobId, SiteId, VoId, Name, Span, Time, Tally);

impl<T> Mirror<Self> for Signed<T> {
    fn of(core: &Self) -> Self {
        core.clone()
    }

    fn into_core(self) -> Self {
        self
    }
}

impl<Core, T: Mirror<Core>> Mirror<Option<Core>> for Option<T> {
    fn of(core: &Option<Core>) -> Self {
        core.as_ref().map(T::of)
    }

    fn into_core(self) -> Option<Core> {
        self.map(T::into_core)
    }
}

impl<Core, T: Mirror<Core>> Mirror<Vec<Core>> for Vec<T> {
    fn of(core: &Vec<Core>) -> Self {
        core.iter().map(T::of).collect()
    }

    fn into_core(self) -> Vec<Core> {
        self.into_iter().map(T::into_core).collect()
    }
}

impl<Core, T: Mirror<Core>> Mirror<Box<Core>> for Box<T> {
    fn of(core: &Box<Core>) -> Self {
        Box::new(T::of(core))
    }

    fn into_core(self) -> Box<Core> {
        Box::new(T::into_core(*self))
    }
}

impl<CoreA, CoreB, A: Mirror<CoreA>, B: Mirror<CoreB>> Mirror<(CoreA, CoreB)> for (A, B) {
    fn of((a, b): &(CoreA, CoreB)) -> Self {
        (A::of(a), B::of(b))
    }

    fn into_core(self) -> (CoreA, CoreB) {
        (self.0.into_core(), self.1.into_core())
    }
}
