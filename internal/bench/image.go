package bench

import (
	"math/rand/v2"
	"slices"
)

const imageWidth = 4096

// addImageRows adds the ForRange loops whose function allocates a row buffer in each call.
func (s *suite) addImageRows() {
	height := scaleCount(2048)
	var input, output []byte
	addRow := func(name, description string, rowCount int, processRows func(output, input []byte, lo, hi int)) {
		workload := newRangeWorkload(rowCount, func(lo, hi int) { processRows(output, input, lo, hi) })
		s.addRow(name, description, addPeakMemory(s.newLoopContenders(external, workload))...).prepareInput = func() {
			input = make([]byte, imageWidth*height)
			_, err := rand.NewChaCha8([32]byte{}).Read(input)
			Must(err)
			output = slices.Clone(input)
		}
	}
	addRow("Blur", "Blur a 4,096 by 2,048 image with ForRange", height, blurRows)
	addRow("Resize", "Resize a 4,096 by 2,048 image to three quarters with ForRange", height*3/4, resizeRows)
}

// blurRows applies a 5 by 5 box filter. It clamps rows at the edges, and skips the edge columns.
func blurRows(output, input []byte, lo, hi int) {
	const radius, boxSize = 2, 5
	columnSums, lastRow := allocateRow(), len(input)/imageWidth-1
	for y := lo; y < hi; y++ {
		clear(columnSums)
		for sourceY := y - radius; sourceY <= y+radius; sourceY++ {
			for x, pixel := range input[min(max(sourceY, 0), lastRow)*imageWidth:][:imageWidth] {
				columnSums[x] += uint16(pixel)
			}
		}
		var boxSum uint16
		for x, columnSum := range columnSums {
			boxSum += columnSum
			if x >= boxSize-1 {
				output[y*imageWidth+x-radius] = byte(boxSum / (boxSize * boxSize))
				boxSum -= columnSums[x-boxSize+1]
			}
		}
	}
}

// resizeRows scales by 3/4 with bilinear interpolation. Source coordinates are in thirds of a pixel.
func resizeRows(output, input []byte, lo, hi int) {
	const outputWidth = imageWidth * 3 / 4
	blended := allocateRow()
	for y := lo; y < hi; y++ {
		top, bottom, weight := input[y*4/3*imageWidth:], input[(y*4/3+1)*imageWidth:], uint16(y*4%3)
		for x := range blended {
			blended[x] = uint16(top[x])*(3-weight) + uint16(bottom[x])*weight
		}
		for x := range outputWidth {
			sourceX, weight := x*4/3, uint16(x*4%3)
			output[y*outputWidth+x] = byte((blended[sourceX]*(3-weight) + blended[sourceX+1]*weight) / 9)
		}
	}
}

// allocateRow is not inlined, so that the buffer is on the heap like one of a variable width.
//
//go:noinline
func allocateRow() []uint16 { return make([]uint16, imageWidth) }
