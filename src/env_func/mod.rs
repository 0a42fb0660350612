//! Global functions that are found by name.

mod any;
mod in_graph;

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

pub use any::Any;
pub(crate) use in_graph::Registered;
use tensorkiln_ir::ensure;

use crate::exclusive::lock;
use crate::tensor::Binding;
use crate::{Error, ErrorKind, Result, TensorType};

static REGISTRY: Mutex<BTreeMap<String, EnvFunc>> = Mutex::new(BTreeMap::new());

type Callback<T> = Box<dyn Fn(&[Any]) -> Result<T> + Send + Sync>;

/// A handle to a global function, which Rust code and compiled graphs can call.
///
/// Handles are compared, hashed and saved by name alone, so a saved graph is bound again when it
/// is loaded. An ONNX node of an unknown domain calls the function named `domain.OpType`, with its
/// input tensors and then an [`Any::Map`] of its attributes.
///
/// ```
/// use tensorkiln::{Any, EnvFunc, Tensor, TensorType, jit};
/// let reverse = EnvFunc::define("docs.reverse", |args| {
///     let mut values = Tensor::try_from(&args[0])?.to_vec::<i32>()?;
///     values.reverse();
///     Ok(Tensor::from(values).into())
/// });
/// let reverse = reverse.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).pure().register()?;
/// assert_eq!(reverse, EnvFunc::get("docs.reverse")?);
///
/// let f = jit(move |x: &Tensor| reverse.apply(&[Any::from(x * 2)]) + 1);
/// assert_eq!(f.call(&Tensor::from([1i32, 2]))?.to_vec::<i32>()?, [5, 3]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Clone)]
pub struct EnvFunc(Arc<EnvFuncBuilder>);

/// An [`EnvFunc`] that is not registered yet.
#[must_use]
pub struct EnvFuncBuilder {
    name: String,
    function: Callback<Any>,
    rule: Option<Callback<Vec<TensorType>>>,
    is_pure: bool,
    overrides: bool,
}

impl EnvFuncBuilder {
    /// The rule that gives the types of the results, which a call from a graph needs.
    ///
    /// It gets the call's arguments, with an [`Any::Type`] for each tensor, whose sizes may be
    /// symbolic. For an ONNX node it may be left out if the file declares those types.
    pub fn results(
        self,
        rule: impl Fn(&[Any]) -> Result<Vec<TensorType>> + Send + Sync + 'static,
    ) -> Self {
        Self { rule: Some(Box::new(rule)), ..self }
    }

    /// Declares that it has no effect, and gives equal results for equal arguments. Only then may
    /// a graph merge its calls, or drop one whose results are unused.
    pub fn pure(self) -> Self {
        Self { is_pure: true, ..self }
    }

    /// Lets it take the name of an earlier function. Earlier handles keep that one.
    pub fn overriding(self) -> Self {
        Self { overrides: true, ..self }
    }

    /// Adds it to the registry.
    pub fn register(self) -> Result<EnvFunc> {
        let name = self.name.clone();
        ensure!(!name.is_empty() && !name.contains('\0'), "{name:?} cannot be an EnvFunc's name");
        let (function, mut registry) = (EnvFunc(Arc::new(self)), lock(&REGISTRY));
        ensure!(
            function.0.overrides || !registry.contains_key(&name),
            "an EnvFunc named {name:?} is registered already, and overriding was not asked for"
        );
        // Dropped after the lock, since what a closure owns may use the registry as it goes.
        let _earlier = registry.insert(name, function.clone());
        drop(registry);
        Ok(function)
    }
}

impl EnvFunc {
    /// Starts to describe a function, for more than [`EnvFunc::register`] can say.
    pub fn define(
        name: &str,
        function: impl Fn(&[Any]) -> Result<Any> + Send + Sync + 'static,
    ) -> EnvFuncBuilder {
        let (name, function) = (name.to_owned(), Box::new(function));
        EnvFuncBuilder { name, function, rule: None, is_pure: false, overrides: false }
    }

    /// Registers a function under a name that must be new.
    ///
    /// ```
    /// use tensorkiln::{Any, EnvFunc};
    /// EnvFunc::register("docs.count", |args| Ok(Any::from(args.len() as i64)))?;
    /// assert_eq!(i64::try_from(&EnvFunc::get("docs.count")?.call(&[Any::None])?)?, 1);
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    pub fn register(
        name: &str,
        function: impl Fn(&[Any]) -> Result<Any> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::define(name, function).register()
    }

    /// The function that is now registered as `name`.
    pub fn get(name: &str) -> Result<Self> {
        let registry = lock(&REGISTRY);
        registry.get(name).cloned().ok_or_else(|| {
            let nearest = registry
                .keys()
                .map(|known| (strsim::damerau_levenshtein(known, name), known))
                .min();
            let hint = nearest.filter(|(distance, _)| 3 * distance <= name.len());
            let hint =
                hint.map(|(_, known)| format!("; did you mean {known:?}?")).unwrap_or_default();
            Error::new(format!("no EnvFunc named {name:?} is registered{hint}"))
        })
    }

    /// The names in the registry, sorted.
    pub fn names() -> Vec<String> {
        lock(&REGISTRY).keys().cloned().collect()
    }

    /// The name that it was registered under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Runs the function now. A panic in it becomes an error.
    pub fn call(&self, args: &[Any]) -> Result<Any> {
        contain(|| (self.0.function)(args)).map_err(|cause| {
            Error::of(ErrorKind::EnvFunc, format!("EnvFunc {:?}: {cause}", self.name()))
        })
    }

    /// This function, as a graph holds it.
    pub(crate) fn binding(&self) -> Binding {
        Binding(self.0.clone())
    }
}

fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| cause.downcast_ref::<&str>().copied());
        Err(Error::new(format!("it panicked: {}", text.unwrap_or("no message"))))
    })
}

impl PartialEq for EnvFunc {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for EnvFunc {}

impl Hash for EnvFunc {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Debug for EnvFunc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EnvFunc").field(&self.name()).finish()
    }
}

impl fmt::Debug for EnvFuncBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnvFuncBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
