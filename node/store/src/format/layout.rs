//! A short way to declare the types of a format.

/// Declares structs and enums that serde can read and write, and whose fields the other formats can see.
macro_rules! layout {
    ($($(#[$attribute:meta])* $kind:ident $name:ident { $($body:tt)* })*) => {
        $(layout!(@$kind $(#[$attribute])* $name { $($body)* });)*
    };
    (@struct $(#[$attribute:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        pub(super) struct $name { $(pub(super) $field: $type),* }
    };
    (@enum $(#[$attribute:meta])* $name:ident { $($body:tt)* }) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        pub(super) enum $name { $($body)* }
    };
}

pub(super) use layout;
