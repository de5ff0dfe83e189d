/// Why a call or a configuration was refused. Nothing has been launched when one is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting has the wrong shape, dtype, device or value.
    #[error("{context}: `{argument}` {found}, but needs {needed}")]
    #[non_exhaustive]
    Invalid {
        /// The function or type that was given the argument.
        context: &'static str,
        /// The argument's name.
        argument: &'static str,
        /// What it was, such as "has shape [2, 3]".
        found: String,
        /// What would be accepted.
        needed: String,
    },
    /// The request is well formed, but this device or this build cannot carry it out.
    #[error("{context}: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The function or type that was asked.
        context: &'static str,
        /// The missing capability or the exceeded limit.
        reason: String,
    },
}

impl Error {
    /// An [`Invalid`](Self::Invalid), which reads "`context`: `argument` `found`, but needs `needed`".
    ///
    /// ```
    /// let error = burn_recurrent::Error::invalid("MyBlock", "heads", "is 0", "at least 1");
    /// assert_eq!(error.to_string(), "MyBlock: `heads` is 0, but needs at least 1");
    /// ```
    pub fn invalid(
        context: &'static str,
        argument: &'static str,
        found: impl Into<String>,
        needed: impl Into<String>,
    ) -> Self {
        Self::Invalid { context, argument, found: found.into(), needed: needed.into() }
    }

    /// An [`Unsupported`](Self::Unsupported), which reads "`context`: `reason`".
    pub fn unsupported(context: &'static str, reason: impl Into<String>) -> Self {
        Self::Unsupported { context, reason: reason.into() }
    }
}
