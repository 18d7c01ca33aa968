//! The fields that we use of libtpu's `tpu.monitoring.runtime.RuntimeMetricService`, by its own numbers.

use prost::Message;

pub const GET_RUNTIME_METRIC: &str = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric";
pub const MEMORY_USED: &str = "tpu.runtime.hbm.memory.usage.bytes";
pub const MEMORY_TOTAL: &str = "tpu.runtime.hbm.memory.total.bytes";
pub const DUTY_CYCLE: &str = "tpu.runtime.tensorcore.dutycycle.percent";

#[derive(Message)]
pub struct MetricRequest {
    #[prost(string, tag = "1")]
    pub metric_name: String,
    /// Otherwise one process answers for all of its job's.
    #[prost(bool, tag = "2")]
    pub skip_node_aggregation: bool,
}

#[derive(Message)]
pub struct MetricResponse {
    #[prost(message, required, tag = "1")]
    pub metric: Rows,
}

#[derive(Message)]
pub struct Rows {
    #[prost(message, repeated, tag = "3")]
    pub metrics: Vec<Row>,
}

#[derive(Message)]
pub struct Row {
    #[prost(message, required, tag = "3")]
    pub gauge: Gauge,
}

#[derive(Message)]
pub struct Gauge {
    #[prost(double, optional, tag = "1")]
    pub as_double: Option<f64>,
    #[prost(int64, optional, tag = "2")]
    pub as_int: Option<i64>,
}
