//! The JSON of site tokens and sign-in links. Fields may be added, never changed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewToken {
    pub name: Option<String>,
    /// Another Unix user, if an admin asks.
    pub user: Option<String>,
    /// By default 30 days.
    pub lasts_s: Option<u64>,
    pub metrics_only: bool,
    /// Whether the token's tasks of GA4GH TES are kept from your files. A token for another user always is.
    pub no_files: bool,
    /// For the `intertie` command: the hash of an upload that names the only folder which those tasks may use.
    pub mandate: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub id: String,
    pub name: Option<String>,
    pub user: String,
    pub metrics_only: bool,
    /// The folder whose files its tasks of GA4GH TES may use, which is `/` for all of its user's.
    pub files: Option<String>,
    pub created: String,
    pub expires: String,
    /// Only when it is made. The site keeps its hash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewLink {
    /// On loopback, even if the API listens on TCP.
    pub local: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignInLink {
    pub url: String,
    pub user: String,
    pub expires: String,
}
