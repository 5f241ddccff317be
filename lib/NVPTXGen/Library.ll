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

; %near, or where %far is set, the library's value at %x.
define float @weft_far_sin(i1 %far, float %x, float %near) alwaysinline {
entry:
  br i1 %far, label %slow, label %done
slow:
  %exact = call float @_Z3sinf(float %x)
  br label %done
done:
  %result = phi float [ %near, %entry ], [ %exact, %slow ]
  ret float %result
}

define float @weft_far_cos(i1 %far, float %x, float %near) alwaysinline {
entry:
  br i1 %far, label %slow, label %done
slow:
  %exact = call float @_Z3cosf(float %x)
  br label %done
done:
  %result = phi float [ %near, %entry ], [ %exact, %slow ]
  ret float %result
}

declare float @_Z3sinf(float)
declare float @_Z3cosf(float)
