// Package expiry orders a memory store's entries by when they expire, so that the
// store can drop them as it is used and needs no goroutine.
package expiry

import "container/heap"

// An Index is an entry's place in a Heap. Entries embed it.
type Index struct{ fromOne int }

// InHeap reports whether the entry has been put, and not removed since.
func (i *Index) InHeap() bool { return i.fromOne > 0 }

func (i *Index) index() *Index { return i } //nolint:unused // Entry needs it

// An Entry is a pointer to a struct that embeds an [Index].
type Entry[E any] interface {
	ExpiresBefore(other E) bool
	index() *Index
}

// A Heap has the entry that expires first at index 0.
type Heap[E Entry[E]] []E

// Put adds e, or moves it after its expiry has changed.
func (h *Heap[E]) Put(e E) {
	if at := e.index(); at.InHeap() {
		heap.Fix((*order[E])(h), at.fromOne-1)
	} else {
		at.fromOne = len(*h) + 1
		heap.Push((*order[E])(h), e)
	}
}

// Remove takes out e, which must be in the Heap.
func (h *Heap[E]) Remove(e E) {
	heap.Remove((*order[E])(h), e.index().fromOne-1)
	e.index().fromOne = 0
}

// order keeps the methods that container/heap needs off the Heap.
type order[E Entry[E]] []E

func (o *order[E]) Len() int           { return len(*o) }
func (o *order[E]) Less(i, j int) bool { return (*o)[i].ExpiresBefore((*o)[j]) }
func (o *order[E]) Push(e any)         { *o = append(*o, e.(E)) }

func (o *order[E]) Swap(i, j int) {
	s := *o
	s[i], s[j] = s[j], s[i]
	s[i].index().fromOne, s[j].index().fromOne = i+1, j+1
}

func (o *order[E]) Pop() any {
	last := len(*o) - 1
	clear((*o)[last:])
	*o = (*o)[:last]
	return nil
}
