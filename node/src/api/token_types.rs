//! The JSON of site tokens and sign-in links. Fields may be added, never changed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewToken {
    pub(crate) name: Option<String>,
    /// Another Unix user, if an admin asks.
    pub(crate) user: Option<String>,
    /// By default 30 days.
    pub(crate) lasts_s: Option<u64>,
    pub(crate) metrics_only: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TokenView {
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) metrics_only: bool,
    pub(crate) created: String,
    pub(crate) expires: String,
    /// Only when it is made. The site keeps its hash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) token: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewLink {
    /// On loopback, even if the API listens on TCP.
    pub(crate) local: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct SignInLink {
    pub(crate) url: String,
    pub(crate) user: String,
    pub(crate) expires: String,
}
