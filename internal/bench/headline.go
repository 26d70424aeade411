package bench

import "slices"

// A Headline selects one metric of one row.
type Headline struct{ RowName, Unit string }

// Headlines lists the figures on the main results page. It covers each call and
// each whole program, and does not depend on the results.
var Headlines = []Headline{
	{"Go/producers=1,task=empty", Time},
	{"Go/producers=48,task=empty", Time},
	{"Go/producers=1,task=10us", Time},
	{"Queue/queue=0,size=2,task=empty", Time},
	{"Tree/in=root,task=empty", Time},
	{"RoundTrip/clients=1,task=empty", Time},
	{"RoundTrip/clients=300,task=10us", Time},
	{"Sleep", Time},
	{"Do/callers=256,task=empty", Time},
	{"Overload/load=2x", CapacityShare},
	{"Future/n=1,from=external,task=empty", Time},
	{"Group/n=10,from=external,task=empty", Time},
	{"Group/n=10000,from=external,task=empty", Time},
	{"MergeSort/n=1000000,from=external", Time},
	{"For/n=1000000,from=external", Time},
	{"StreamChan/ordered=true", Time},
	{"Lanes/lanes=10,task=empty", Time},
	{"Keyed/keys=1000,task=10us", Time},
	{"HotKey", P99},
	{"WaitBursts/block=false", LaterBurstTime},
	{"Dirhash", Time},
	{"Blur", Time},
	{"Pipeline/form=staged", Time},
	{"HTTPFanOut/clients=1", P50},
	{"HTTPService", QuietTenantP99},
}

// IsHeadline reports whether Headlines has a metric of r.
func (r *Row) IsHeadline() bool {
	return slices.ContainsFunc(Headlines, func(h Headline) bool { return h.RowName == r.Name })
}
