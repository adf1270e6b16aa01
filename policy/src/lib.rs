//! What a site decides.
