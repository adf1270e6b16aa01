//! The Intertie peer.
