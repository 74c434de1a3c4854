package inspect

// A Need is a command that a guard sends to Redis, by itself or in a script.
type Need struct {
	// Name is as an ACL has it.
	Name string
	For  Purpose
	// Direct is false for a command that only scripts send.
	Direct bool

	// trial holds arguments with which the command changes nothing. Where there are
	// none such, it holds some that the command refuses with the error in refusal.
	trial, refusal string
}

// A Purpose says what stops working without a command.
type Purpose int

// The purposes of a [Need].
const (
	ForScripts Purpose = iota
	ForCalls
	ForWaking
	ForReplicaAcks
	ForMoves
	ForPartitions
	ForCluster
	// ForHints is for commands that the guard or go-redis can do without.
	ForHints
)

// Needs lists every command. Tests hold the scripts and the ACL in docs/redis.md to it.
// In a trial, KEY stands for a key that is absent, and CHANNEL for the namespace's channel.
var Needs = []Need{
	{Name: "eval", For: ForScripts, Direct: true, trial: "return 1 KEY"},
	{Name: "evalsha", For: ForScripts, Direct: true, trial: "0000000000000000000000000000000000000000 1 KEY", refusal: "NOSCRIPT"},

	{Name: "time", For: ForCalls},
	{Name: "get", For: ForCalls, trial: "KEY"},
	{Name: "mget", For: ForCalls, trial: "KEY"},
	{Name: "set", For: ForCalls, Direct: true, trial: "KEY 0 XX"}, // Redis 6.2 holds no script to min-replicas-to-write
	{Name: "setrange", For: ForCalls, trial: "KEY x 0", refusal: "not an integer"},
	{Name: "del", For: ForCalls, trial: "KEY"},
	{Name: "exists", For: ForCalls, trial: "KEY"},
	{Name: "pexpire", For: ForCalls, trial: "KEY 1"},
	{Name: "zadd", For: ForCalls, trial: "KEY XX 0 member"},
	{Name: "zrem", For: ForCalls, trial: "KEY member"},
	{Name: "zlexcount", For: ForCalls, trial: "KEY - +"},
	{Name: "zrangebylex", For: ForCalls, trial: "KEY - +"},
	{Name: "zrevrangebylex", For: ForCalls, trial: "KEY + -"},
	{Name: "hget", For: ForCalls, trial: "KEY field"},
	{Name: "hgetall", For: ForCalls, trial: "KEY"},
	{Name: "hset", For: ForCalls, trial: "KEY field 0 odd", refusal: "wrong number of arguments"},
	{Name: "hdel", For: ForCalls, trial: "KEY field"},

	{Name: "publish", For: ForWaking, trial: "CHANNEL nobody"},
	{Name: "subscribe", For: ForWaking, Direct: true, trial: "CHANNEL"},
	{Name: "wait", For: ForReplicaAcks, Direct: true, trial: "0 1"},
	{Name: "pttl", For: ForMoves, trial: "KEY"},
	{Name: "scan", For: ForPartitions, Direct: true, trial: "0 COUNT 1"},
	{Name: "ping", For: ForHints, Direct: true},
	{Name: "info", For: ForHints, Direct: true, trial: "memory"},

	// go-redis also makes a ClusterClient of a master behind Sentinels.
	{Name: "cluster|slots", For: ForCluster, Direct: true, refusal: "cluster support disabled"},
	{Name: "asking", For: ForCluster, Direct: true, refusal: "cluster support disabled"},
}

// ClientNeeds lists what go-redis also sends. It does without the first two, which it asks a
// Cluster. It cannot connect without the others if it has a DB, a ClientName, or reads from replicas.
var ClientNeeds = []string{"cluster|shards", "command", "select", "client|setname", "readonly"}
