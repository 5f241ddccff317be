; Library.ll - The math functions that need branches and are not libclc's.
target triple = "nvptx64-unknown-unknown"

; The exact remainder, by binary long division: every step is exact, subnormals
; included. NVPTX's frem is not, and libclc's fmod mishandles subnormals.
define float @weft_fmod_f32(float %x, float %y) {
entry:
  %a = call float @llvm.fabs.f32(float %x)
  %b = call float @llvm.fabs.f32(float %y)
  %finite = fcmp olt float %a, 0x7FF0000000000000
  %nonzero = fcmp ogt float %b, 0.0
  %defined = and i1 %finite, %nonzero
  br i1 %defined, label %grow, label %undefined
grow:
  %top = phi float [ %b, %entry ], [ %twice, %grow ]
  %twice = fadd float %top, %top
  %fits = fcmp ole float %twice, %a
  br i1 %fits, label %grow, label %shrink
shrink:
  %step = phi float [ %top, %grow ], [ %half, %shrink ]
  %rest = phi float [ %a, %grow ], [ %next, %shrink ]
  %takes = fcmp oge float %rest, %step
  %less = fsub float %rest, %step
  %next = select i1 %takes, float %less, float %rest
  %half = fmul float %step, 0.5
  %more = fcmp oge float %next, %b
  br i1 %more, label %shrink, label %done
done:
  %signed = call float @llvm.copysign.f32(float %next, float %x)
  ret float %signed
undefined:
  ret float 0x7FF8000000000000
}

define double @weft_fmod_f64(double %x, double %y) {
entry:
  %a = call double @llvm.fabs.f64(double %x)
  %b = call double @llvm.fabs.f64(double %y)
  %finite = fcmp olt double %a, 0x7FF0000000000000
  %nonzero = fcmp ogt double %b, 0.0
  %defined = and i1 %finite, %nonzero
  br i1 %defined, label %grow, label %undefined
grow:
  %top = phi double [ %b, %entry ], [ %twice, %grow ]
  %twice = fadd double %top, %top
  %fits = fcmp ole double %twice, %a
  br i1 %fits, label %grow, label %shrink
shrink:
  %step = phi double [ %top, %grow ], [ %half, %shrink ]
  %rest = phi double [ %a, %grow ], [ %next, %shrink ]
  %takes = fcmp oge double %rest, %step
  %less = fsub double %rest, %step
  %next = select i1 %takes, double %less, double %rest
  %half = fmul double %step, 0.5
  %more = fcmp oge double %next, %b
  br i1 %more, label %shrink, label %done
done:
  %signed = call double @llvm.copysign.f64(double %next, double %x)
  ret double %signed
undefined:
  ret double 0x7FF8000000000000
}

; Wraps. The exponent is unsigned.
define i64 @weft_power_i64(i64 %base, i64 %exponent) {
entry:
  br label %loop
loop:
  %square = phi i64 [ %base, %entry ], [ %squared, %loop ]
  %bits = phi i64 [ %exponent, %entry ], [ %higher, %loop ]
  %product = phi i64 [ 1, %entry ], [ %next, %loop ]
  %odd = trunc i64 %bits to i1
  %factor = select i1 %odd, i64 %square, i64 1
  %next = mul i64 %product, %factor
  %squared = mul i64 %square, %square
  %higher = lshr i64 %bits, 1
  %more = icmp ne i64 %higher, 0
  br i1 %more, label %loop, label %done
done:
  ret i64 %next
}

; The first 192 bits of 1 / pi, 24 at a time.
@weft_inverse_pi = private addrspace(1) constant [8 x double] [
  double 0x3FD45F3040000000, double 0x3E66E4E440000000,
  double 0x3CA529FC00000000, double 0x3B33ABE800000000,
  double 0x39EF534DC0000000, double 0x386C0DB620000000,
  double 0x36D2B32780000000, double 0x3540E41000000000]

; The sine, or the cosine if %cos is set, where the magnitude of %x is above
; %limit, and else %near. It takes off a multiple of pi in f64, and sums Taylor's
; series. It needs few registers, which a caller must keep free on its fast path.
define float @weft_far_sine(i1 %cos, float %x, float %limit, float %near) {
entry:
  %size = call float @llvm.fabs.f32(float %x)
  %far = fcmp ogt float %size, %limit
  br i1 %far, label %slow, label %done
slow:
  %angle = fpext float %x to double
  %phase = select i1 %cos, double 0.5, double 0.0
  %moderate = fcmp olt float %size, 8388608.0
  br i1 %moderate, label %once, label %piecewise
once:
  %turns = call double @llvm.fma.f64(double %angle, double 0.3183098861837907, double %phase)
  ; Adding 1.5 * 2^52 leaves the nearest whole number in the low bits.
  %shifted = fadd double %turns, 0x4338000000000000
  %whole = fsub double %shifted, 0x4338000000000000
  %back = fsub double %phase, %whole
  %rough = call double @llvm.fma.f64(double %back, double 3.141592653589793, double %angle)
  %exact = call double @llvm.fma.f64(double %back, double 1.2246467991473532e-16, double %rough)
  %halves = bitcast double %shifted to i64
  br label %series
; Each product is exact, and so is what remains of it without its whole turns.
; A sum is rounded only once the later pieces are too small to cancel it.
piecewise:
  %i = phi i32 [ 0, %slow ], [ %next, %piecewise ]
  %before = phi double [ %phase, %slow ], [ %fraction, %piecewise ]
  %counted = phi i64 [ 0, %slow ], [ %total, %piecewise ]
  %address = getelementptr double, ptr addrspace(1) @weft_inverse_pi, i32 %i
  %piece = load double, ptr addrspace(1) %address
  %product = fmul double %angle, %piece
  %half = fmul double %product, 0.5
  %even = call double @llvm.roundeven.f64(double %half)
  %rest = call double @llvm.fma.f64(double %even, double -2.0, double %product)
  %sum = fadd double %before, %rest
  %rounded = fadd double %sum, 0x4338000000000000
  %carry = fsub double %rounded, 0x4338000000000000
  %fraction = fsub double %sum, %carry
  %carried = bitcast double %rounded to i64
  %total = xor i64 %counted, %carried
  %next = add i32 %i, 1
  ; Only the last piece is below 2^-168. ptxas would unroll a counted loop.
  %more = fcmp oge double %piece, 0x3570000000000000
  br i1 %more, label %piecewise, label %scale
scale:
  %scaled = fmul double %fraction, 3.141592653589793
  br label %series
series:
  %r = phi double [ %exact, %once ], [ %scaled, %scale ]
  %count = phi i64 [ %halves, %once ], [ %total, %scale ]
  %rr = fmul double %r, %r
  %p11 = call double @llvm.fma.f64(double %rr, double 1.6059043836821613e-10, double -2.505210838544172e-08)
  %p9 = call double @llvm.fma.f64(double %rr, double %p11, double 2.7557319223985893e-06)
  %p7 = call double @llvm.fma.f64(double %rr, double %p9, double -1.984126984126984e-04)
  %p5 = call double @llvm.fma.f64(double %rr, double %p7, double 8.333333333333333e-03)
  %p3 = call double @llvm.fma.f64(double %rr, double %p5, double -1.6666666666666666e-01)
  %p1 = call double @llvm.fma.f64(double %rr, double %p3, double 1.0)
  %wide = fmul double %r, %p1
  %sine = fptrunc double %wide to float
  %flipped = fneg float %sine
  %odd = trunc i64 %count to i1
  %signed = select i1 %odd, float %flipped, float %sine
  ret float %signed
done:
  ret float %near
}
