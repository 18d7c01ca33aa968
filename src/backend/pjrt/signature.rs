//! What a compiled program takes. PJRT has no call for that, but gives the optimised HLO, which says.

use std::collections::{BTreeSet, HashMap};

use prost::Message;
use tpud_api::v1::{ArrayType, ElementType};

pub struct Signature {
    /// `None` if one of them is no array that we carry.
    pub parameters: Option<Vec<ArrayType>>,
    /// The parameters that a run consumes. One that is offered, and that no result can reuse, is left alone.
    pub donated: BTreeSet<usize>,
    /// By result: the parameter whose memory it takes over.
    pub donors: HashMap<usize, usize>,
    /// Whether the size of a result is known only once it has been computed.
    pub has_dynamic_results: bool,
}

/// The fields that we read of XLA's `HloModuleProtoWithConfig` and the messages in it.
#[derive(Message)]
struct ModuleWithConfig {
    #[prost(message, optional, tag = "1")]
    hlo_module: Option<Module>,
}

#[derive(Message)]
struct Module {
    #[prost(message, optional, tag = "4")]
    host_program_shape: Option<ProgramShape>,
    #[prost(message, required, tag = "8")]
    input_output_alias: Aliases,
}

#[derive(Message)]
struct ProgramShape {
    #[prost(message, repeated, tag = "1")]
    parameters: Vec<Shape>,
    #[prost(message, required, tag = "2")]
    result: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(int32, tag = "2")]
    element_type: i32,
    #[prost(int64, repeated, tag = "3")]
    dimensions: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    tuple_shapes: Vec<Shape>,
    #[prost(bool, repeated, tag = "6")]
    is_dynamic_dimension: Vec<bool>,
}

#[derive(Message)]
struct Aliases {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Alias>,
}

#[derive(Message)]
struct Alias {
    /// Empty if there is just one result.
    #[prost(uint64, repeated, tag = "1")]
    output_shape_index: Vec<u64>,
    #[prost(uint64, tag = "2")]
    parameter_number: u64,
    /// Empty unless the parameters are one tuple.
    #[prost(uint64, repeated, tag = "3")]
    parameter_shape_index: Vec<u64>,
}

impl Shape {
    fn array(self) -> Option<ArrayType> {
        use ElementType::*;
        // XLA's `PrimitiveType` is numbered as PJRT's types are only this far.
        let element = match self.element_type {
            alike @ 1..=12 => ElementType::try_from(alike).ok()?,
            15 => C64,
            16 => Bf16,
            17 => Token,
            18 => C128,
            19 => F8e5m2,
            20 => F8e4m3fn,
            21 => S4,
            22 => U4,
            23 => F8e4m3b11fnuz,
            24 => F8e5m2fnuz,
            25 => F8e4m3fnuz,
            26 => S2,
            27 => U2,
            28 => F8e4m3,
            29 => F8e3m4,
            30 => S1,
            31 => U1,
            32 => F4e2m1fn,
            33 => F8e8m0fnu,
            35 => F6e3m2fn,
            36 => F6e2m3fn,
            37 => F8e5m3fnu,
            _ => return None,
        };
        Some(ArrayType { element_type: element.into(), dims: self.dimensions })
    }

    fn is_dynamic(&self) -> bool {
        self.is_dynamic_dimension.contains(&true) || self.tuple_shapes.iter().any(Self::is_dynamic)
    }
}

impl Signature {
    /// `None` for a format that we cannot read.
    pub(super) fn read(format: &str, code: &[u8]) -> Option<Self> {
        let module = ModuleWithConfig::decode((format == "hlo_with_config").then_some(code)?).ok()?.hlo_module?;
        let ProgramShape { mut parameters, result } = module.host_program_shape?;
        if let [tuple] = &mut parameters[..]
            && !tuple.tuple_shapes.is_empty()
        {
            parameters = std::mem::take(&mut tuple.tuple_shapes);
        }
        let flat = |number: u64, within: &[u64]| *within.first().unwrap_or(&number) as usize;
        let aliases = module.input_output_alias.entries.iter();
        let donors: HashMap<_, _> = aliases
            .map(|it| (flat(0, &it.output_shape_index), flat(it.parameter_number, &it.parameter_shape_index)))
            .collect();
        Some(Self {
            parameters: parameters.into_iter().map(Shape::array).collect(),
            donated: donors.values().copied().collect(),
            donors,
            has_dynamic_results: result.is_dynamic(),
        })
    }
}
